"""One batch on its way through a method: what the parts read, and what they leave each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks.gradient import Model, Objective
from unshaken.attacks.pgd import pgd
from unshaken.distributed import Shard
from unshaken.errors import InputError
from unshaken.methods.boundary import BoundaryTracker
from unshaken.methods.diagnostics import Diagnostics
from unshaken.methods.hooks import Context
from unshaken.threats import Region, Threat

View = Literal["adversarial", "boundary", "clean"]
VIEWS: tuple[View, ...] = ("adversarial", "boundary", "clean")  # in the order of their passes


@dataclass
class Step:
    """What a loss term, a training attack or a hook receives."""

    context: Context
    threat: Threat
    """The training attack's norm and budget at this step."""
    images: dict[View, Tensor]
    """The clean batch and, once the attack has run, its adversarial and boundary versions."""
    labels: Tensor
    """Each image's class. If rows of probabilities were given, it is the likeliest one."""
    index: Tensor | None
    """Each image's position in the caller's training data, before any of it was held out."""
    share: Shard
    """Which rows of the batch this process has. Alone, it has them all."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a part leaves for a later point of the same step."""
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    attack_penalties: list[Callable[[Tensor], Tensor | float]] = field(default_factory=list)
    """Functions of the logits that are added to what the attack maximises."""
    loss: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.network, self.clock = self.context.network, self.context.clock
        self._passes: dict[View, tuple[Tensor, dict[str, Tensor]]] = {}
        self.relabel(self.labels)

    def relabel(self, labels: Tensor) -> None:
        """Take class numbers, or a row of probabilities for each image."""
        self._given, self.labels = labels, labels if labels.ndim == 1 else labels.argmax(1)

    def label_probabilities(self, classes: int) -> Tensor:
        dtype = self.images["clean"].dtype
        if self._given.ndim == 2:
            return self._given.to(dtype)
        return (self._given[:, None] == torch.arange(classes, device=self._given.device)).to(dtype)

    @property
    def targets(self) -> Tensor:
        """What a cross-entropy fits: the labels as they were given, mixed with any teacher's."""
        if self.context.teacher is None:
            return self._given
        taught = self.teacher_logits.softmax(1)
        own = self.label_probabilities(taught.shape[1])
        return own.lerp(taught, self.context.method.teacher_share)

    @cached_property
    def teacher_logits(self) -> Tensor:
        """The teacher's logits on the clean images."""
        if self.context.teacher is None:
            raise InputError("A part reads the teacher's logits. Give a teacher.")
        with torch.no_grad():
            return self.context.teacher.evaluating(self.images["clean"])

    def logits(self, view: View) -> Tensor:
        """Train-mode logits with their gradient. Each view is run once, however many terms ask."""
        return self._pass(view)[0]

    def features(self, layer: str, view: View = "adversarial") -> Tensor:
        """A layer's output in the same pass. "penultimate" is the last linear layer's input."""
        if layer not in self.context.layers:
            raise InputError(f"A part reads the features of {layer!r}. Name that in its `layers`.")
        if layer not in (found := self._pass(view)[1]):
            raise InputError(f"The model did not call the layer {layer!r}. Name another one.")
        return found[layer]

    def total_loss(self) -> Tensor:
        for view in self.context.views:  # the order shows in BatchNorm's running statistics
            self._pass(view)
        return torch.as_tensor(sum(term(self) for term in self.context.method.loss))

    def forget_passes(self) -> None:
        self._passes.clear()

    def release_graph(self) -> None:
        """Later hooks still read the same logits and features, without their gradient."""
        self.loss = self.loss.detach()
        for view, (logits, features) in self._passes.items():
            self._passes[view] = logits.detach(), {k: v.detach() for k, v in features.items()}
        self.attack_penalties.clear()  # they refer back to this step, which would keep it alive

    # For attacks

    @cached_property
    def region(self) -> Region:
        """The images within the budget."""
        return self.threat.around(self.images["clean"])

    @cached_property
    def boundary(self) -> BoundaryTracker:
        wanted = "boundary" in self.context.views
        return BoundaryTracker(self.labels, self.context.method.boundary if wanted else None)

    def attack_loss(self, logits: Tensor, _: int = 0) -> Tensor:
        """What an attack maximises unless it says otherwise."""
        return self.penalised(F.cross_entropy(logits, self.targets), logits)

    def penalised(self, loss: Tensor, logits: Tensor) -> Tensor:
        for penalty in self.attack_penalties:
            loss = loss + penalty(logits)
        return loss

    def pgd(
        self,
        start: Tensor,
        sizes: Sequence[float] = (1.0,),
        model: Model | None = None,
        objective: Objective | None = None,
    ) -> Tensor:
        """Projected gradient steps of these sizes, in budgets, by default in eval mode."""
        watched = self.boundary.watching(model or self.network.evaluating)
        return pgd(watched, objective or self.attack_loss, self.region, start, sizes)

    def _pass(self, view: View) -> tuple[Tensor, dict[str, Tensor]]:
        if view != "clean" and self.images.get(view) is self.images["clean"]:
            return self._pass("clean")
        if view not in self._passes:
            if view not in self.images:
                raise InputError(
                    f"A loss term asks for {view!r} images, but this step has only "
                    f"{', '.join(self.images)}. Name the view in the term's `views`."
                )
            self._passes[view] = self.network.with_features(self.images[view], self.context.layers)
        return self._passes[view]
