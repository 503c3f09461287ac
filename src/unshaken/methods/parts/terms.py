"""Loss terms. A method's loss is their sum, and each is a mean over the batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor

from unshaken import losses
from unshaken.errors import InputError
from unshaken.methods.clock import Clock
from unshaken.methods.parts.schedules import Weight, has_begun, weight_at
from unshaken.methods.step import Step, View
from unshaken.settings import Proportion, Settings

Distance = Literal["nuclear", "squared", "kl"]


def distance(kind: Distance, step: Step, logits: Tensor, reference: Tensor) -> Tensor:
    if kind != "nuclear":
        per_image = losses.squared_distance if kind == "squared" else losses.kl_divergence
        return per_image(logits, reference).mean()
    if step.share.in_whole_groups(losses.NUCLEAR_GROUP):
        return losses.nuclear_norm(logits, reference)
    difference = step.share.gather(logits - reference)  # a group spans several processes
    return losses.nuclear_norm(difference, torch.zeros_like(difference))


class CrossEntropy(Settings):
    kind: Literal["cross-entropy"] = "cross-entropy"
    view: View = "adversarial"
    weight: Weight = 1.0
    smoothing: Proportion = 0.0

    @property
    def views(self) -> tuple[View, ...]:
        return (self.view,)

    def __call__(self, step: Step) -> Tensor:
        loss = F.cross_entropy(step.logits(self.view), step.labels, label_smoothing=self.smoothing)
        return weight_at(self.weight, step.clock) * loss


class Consistency(Settings):
    """The distance from the clean output, with gradient through both passes.

    "nuclear" is NuAT's regulariser, "squared" is GAT's and "kl" is that of TRADES.
    """

    kind: Literal["consistency"] = "consistency"
    distance: Distance
    weight: Weight
    view: Literal["adversarial", "boundary"] = "adversarial"

    @property
    def views(self) -> tuple[View, ...]:
        return (self.view, "clean")

    def __call__(self, step: Step) -> Tensor:
        gap = distance(self.distance, step, step.logits(self.view), step.logits("clean"))
        return weight_at(self.weight, step.clock) * gap


class Mart(Settings):
    """MART (Wang et al., 2020): a boosted cross-entropy, and a KL that stresses unsure images."""

    kind: Literal["mart"] = "mart"
    weight: Weight = 5.0

    @property
    def views(self) -> tuple[View, ...]:
        return ("adversarial", "clean")

    def __call__(self, step: Step) -> Tensor:
        logits, clean, labels = step.logits("adversarial"), step.logits("clean"), step.labels
        rival = losses.without(logits, labels).argmax(1)
        log_not_rival = losses.without(logits, rival).logsumexp(1) - logits.logsumexp(1)
        doubt = 1 - losses.pick(clean.softmax(1), labels)
        consistency = (losses.kl_divergence(logits, clean) * doubt).mean()
        boosted = F.cross_entropy(logits, labels) - log_not_rival.mean()
        return boosted + weight_at(self.weight, step.clock) * consistency


class Ensembling(Settings):
    """Temporal ensembling (Dong et al., 2022): stay near each image's own past predictions.

    Boundary examples have a table of their own. The other views share the clean image's.
    """

    kind: Literal["ensembling"] = "ensembling"
    views: Annotated[tuple[View, ...], Field(min_length=1)] = ("adversarial",)
    weight: Weight = 30.0
    """Per class: the paper's w is this times the class count, by which its penalty is divided."""
    start: Proportion = 0.45
    ramp: Annotated[Proportion, Field(gt=0)] = 0.3
    decay: Annotated[Proportion, Field(lt=1)] = 0.9

    @torch.no_grad()
    def remember(self, step: Step, source: View, tables: dict[str, Tensor], size: int) -> None:
        """Blend the prediction on `source` into its table, and set the step's targets from it."""
        served = [view for view in self.views if (view == "boundary") == (source == "boundary")]
        if not served or not has_begun(self.start, step.clock):
            return
        probabilities = step.network.evaluating(step.images[source]).softmax(1)
        if source not in tables:
            tables[source] = probabilities.new_zeros(size, probabilities.shape[1])
        blend = tables[source][step.index].lerp(probabilities, 1 - self.decay)
        assert step.index is not None  # a Trainer refuses to go on without it
        # Any process may meet these images next, so each keeps the whole table.
        tables[source][step.share.gather(step.index)] = step.share.gather(blend)
        step.targets |= dict.fromkeys(served, blend / blend.sum(1, keepdim=True))

    def penalty(self, step: Step, view: View, logits: Tensor) -> Tensor | float:
        if view not in step.targets:
            return 0.0
        weight = weight_at(self.weight, step.clock) * step.clock.value(
            partial(self._rise, step.clock)
        )
        return weight * (logits.softmax(1) - step.targets[view]).square().sum(1).mean()

    def _rise(self, clock: Clock) -> float:
        return math.exp(-5 * (1 - min(1.0, (clock.epoch_end - self.start) / self.ramp)) ** 2)

    def __call__(self, step: Step) -> Tensor | float:
        return sum(self.penalty(step, view, step.logits(view)) for view in step.targets)


class Custom(Settings):
    """Your own term: a function from a `Step` to a scalar."""

    kind: Literal["custom"] = "custom"
    name: str
    function: Callable[[Step], Tensor] | None = Field(None, exclude=True)
    weight: Weight = 1.0
    views: tuple[View, ...] = ()
    """Needed only for "boundary", which the attack records on request."""

    def __call__(self, step: Step) -> Tensor:
        assert self.function is not None  # a Trainer refuses a term that has lost its function
        value = self.function(step)
        if not isinstance(value, Tensor) or value.ndim:
            raise InputError(f"The loss term {self.name!r} must return a scalar tensor: its mean.")
        step.diagnostics.record(f"term_{self.name}", value, weight=len(step.labels))
        return weight_at(self.weight, step.clock) * value


def _wrap_function(term: Any) -> Any:
    if callable(term) and not isinstance(term, Settings):
        return Custom(name=getattr(term, "__name__", type(term).__name__), function=term)
    return term


Term = Annotated[
    CrossEntropy | Consistency | Mart | Ensembling | Custom,
    Field(discriminator="kind"),
    BeforeValidator(_wrap_function),
]
