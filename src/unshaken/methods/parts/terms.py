"""Loss terms. A method's loss is their sum, and each is a mean over the batch."""

import math
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken import losses
from unshaken.errors import InputError
from unshaken.methods.custom import UserPart
from unshaken.methods.hooks import Part
from unshaken.methods.parts.schedules import Weight, weight_at
from unshaken.methods.step import Step, View
from unshaken.settings import Proportion

Distance = Literal["nuclear", "squared", "kl"]


def distance(kind: Distance, step: Step, logits: Tensor, reference: Tensor) -> Tensor:
    if kind != "nuclear":
        per_image = losses.squared_distance if kind == "squared" else losses.kl_divergence
        return per_image(logits, reference).mean()
    if step.share.in_whole_groups(losses.NUCLEAR_GROUP):
        return losses.nuclear_norm(logits, reference)
    difference = step.share.gather(logits - reference)  # a group spans several processes
    return losses.nuclear_norm(difference, torch.zeros_like(difference))


class Term(Part):
    """The base of every loss term."""

    reads_labels: ClassVar[bool] = True

    def __call__(self, step: Step) -> Tensor | float:
        raise NotImplementedError

    def reads(self, attacked: bool) -> tuple[View, ...]:
        """The images whose logits it needs, given whether the method has an attack."""
        raise NotImplementedError

    def weight_of(self, distance: Distance) -> Weight | None:
        """Its weight, if it penalises this distance. A guided attack shares that weight."""
        return None

    def smooths_labels(self) -> bool:
        return False


class CrossEntropy(Term):
    """The cross-entropy of one view of the batch."""

    kind: Literal["cross-entropy"] = "cross-entropy"
    view: View = "adversarial"
    weight: Weight = 1.0
    """A number or a schedule."""
    smoothing: Proportion = 0.0
    """The label smoothing."""
    power: Proportion = 0.0
    """Above 0, the generalised cross-entropy (1 - p^q) / q, which stresses hopeless images less.

    This is q for up to ten classes. With more, q is lower, so that a blind guess weighs the same.
    """

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return (self.view,)

    def smooths_labels(self) -> bool:
        return self.smoothing > 0

    def __call__(self, step: Step) -> Tensor:
        logits = step.logits(self.view)
        if not self.power:
            loss = F.cross_entropy(logits, step.targets, label_smoothing=self.smoothing)
        else:
            q = self.power * min(1, 1 / math.log10(logits.shape[1]))
            fit = losses.generalised_cross_entropy(logits, step.targets, q).mean()
            loss = fit.lerp(-logits.log_softmax(1).mean(), self.smoothing)
        return weight_at(self.weight, step.clock) * loss


class Consistency(Term):
    """The distance from the clean output, with gradient through both passes.

    "nuclear" is NuAT's regulariser, "squared" is GAT's and "kl" is that of TRADES.
    """

    kind: Literal["consistency"] = "consistency"
    distance: Distance
    weight: Weight
    """A number or a schedule."""
    view: Literal["adversarial", "boundary"] = "adversarial"
    reads_labels: ClassVar[bool] = False

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return (self.view, "clean")

    def weight_of(self, distance: Distance) -> Weight | None:
        return self.weight if distance == self.distance else None

    def __call__(self, step: Step) -> Tensor:
        gap = distance(self.distance, step, step.logits(self.view), step.logits("clean"))
        return weight_at(self.weight, step.clock) * gap


class Distillation(Term):
    """The KL divergence from the teacher's output on the clean image."""

    kind: Literal["distillation"] = "distillation"
    view: View = "adversarial"
    weight: Weight = 1.0
    """A number or a schedule."""

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return (self.view,)

    def needs_teacher(self) -> bool:
        return True

    def __call__(self, step: Step) -> Tensor:
        gap = distance("kl", step, step.logits(self.view), step.teacher_logits)
        return weight_at(self.weight, step.clock) * gap


class Mart(Term):
    """MART (Wang et al., 2020): a boosted cross-entropy, and a KL that stresses unsure images."""

    kind: Literal["mart"] = "mart"
    weight: Weight = 5.0
    """The weight of the KL term."""

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return ("adversarial", "clean")

    def __call__(self, step: Step) -> Tensor:
        logits, clean, labels = step.logits("adversarial"), step.logits("clean"), step.labels
        rival = losses.without(logits, labels).argmax(1)
        log_not_rival = losses.without(logits, rival).logsumexp(1) - logits.logsumexp(1)
        doubt = 1 - losses.pick(clean.softmax(1), labels)
        consistency = (losses.kl_divergence(logits, clean) * doubt).mean()
        boosted = F.cross_entropy(logits, step.targets) - log_not_rival.mean()
        return boosted + weight_at(self.weight, step.clock) * consistency


class Custom(UserPart, Term):
    """Your own loss term: a function from a `Step` to a scalar."""

    weight: Weight = 1.0
    """A number or a schedule."""
    views: tuple[View, ...] = ()
    """The views that it reads. Only boundary examples must be asked for in this way."""

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return self.views or (("adversarial",) if attacked else ())

    def __call__(self, step: Step) -> Tensor:
        value = self.call(step)
        if not isinstance(value, Tensor) or value.ndim:
            raise InputError(f"The loss term {self.name!r} must return a scalar tensor: its mean.")
        step.diagnostics.record(f"term_{self.name}", value, weight=len(step.labels))
        return weight_at(self.weight, step.clock) * value
