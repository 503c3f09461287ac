"""Parts that train for certificates: interval bounds, and the noise of randomised smoothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unshaken.certification.bounds import Bounds, leads_of
from unshaken.certification.tracing import Tracer
from unshaken.errors import InputError
from unshaken.methods.hooks import Context, Hook
from unshaken.methods.parts.attacks import TrainingAttack
from unshaken.methods.parts.schedules import Weight, weight_at
from unshaken.methods.parts.terms import Term
from unshaken.methods.step import Step, View
from unshaken.settings import Positive

if TYPE_CHECKING:
    from unshaken.methods.method import Method


class IntervalBounds(Term):
    """The cross-entropy of the worst logits that interval bounds allow (Gowal et al., 2018).

    BatchNorm takes its statistics from the clean images, as in Shi et al. (2021). In a warm-up,
    the budget grows with the third power of the time.
    """

    kind: Literal["interval-bounds"] = "interval-bounds"
    weight: Weight = 1.0
    """A number or a schedule."""
    recordable: ClassVar[bool] = False

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return ("clean",)

    def passes(self, method: "Method") -> int:
        return 4  # the centres and the radii, forward and backward

    def certified_by(self, eps: float) -> dict[str, Any]:
        return {"certify": True}

    def objections(self, method: "Method") -> Iterator[str]:
        if method.perturbation or method.mixing:
            yield "interval bounds take neither weight perturbation nor mixed labels."

    def build(self, context: Context) -> Hook:
        if context.network.runtime.micro_batch_size:
            raise InputError("Interval bounds need the whole batch. Leave micro_batch_size out.")
        return _Tracing()

    def __call__(self, step: Step) -> Tensor:
        images, labels, classes = step.images["clean"], step.labels, step.logits("clean").shape[1]
        graph = step.notes["tracer"].graph(step.logits("clean"), images.dtype, exact=False)
        every = torch.arange(classes, device=labels.device).expand(len(labels), -1)
        # Intervals widen ten thousand times through a new network, so they must start tiny.
        grown = step.context.method.budget_share(step.clock.progress)
        threat = replace(step.threat, eps=step.threat.eps * grown**2)
        bounds = Bounds(graph, threat, images, rounding=False)
        margins = bounds.lowest_margins(leads_of(labels, every, classes, images.dtype))
        step.diagnostics.record("certified_share", (margins >= 0).all(1))
        return weight_at(self.weight, step.clock) * F.cross_entropy(-margins, labels)


class _Tracing(Hook):
    """Traces the step's own pass on the clean images, which the other terms then share."""

    def after_attack(self, step: Step) -> None:
        tracer = step.notes["tracer"] = Tracer(step.network.module, step.images["clean"])
        with step.network.uncompiled(), tracer.tracing(), _WithoutDropout():
            step.logits("clean")

    def after_update(self, step: Step) -> None:
        del step.notes["tracer"]


class _WithoutDropout(TorchFunctionMode):
    """The bounds are for the network as it will be certified, and that drops nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        skipped = "dropout" in getattr(func, "__name__", "")
        return args[0] if skipped else func(*args, **(kwargs or {}))


class GaussianNoise(TrainingAttack):
    """No attack, but the noise under which a smoothed classifier votes (Cohen et al., 2019)."""

    kind: Literal["gaussian-noise"] = "gaussian-noise"
    deviation: Positive = 1.0
    """In each pixel, as a multiple of eps."""

    def __call__(self, step: Step) -> Tensor:
        clean = step.images["clean"]
        return clean + torch.randn_like(clean) * (self.deviation * step.threat.eps)

    def gradient_steps(self) -> int:
        return 0

    def certified_by(self, eps: float) -> dict[str, Any]:
        return {"smoothing": self.deviation * eps}

    def build(self, context: Context) -> None:
        if context.union or context.threat.geometry.order != 2:
            raise InputError("Gaussian noise trains for smoothing, which needs the norm l2.")
