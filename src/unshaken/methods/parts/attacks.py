"""The attacks that make training examples. Sizes are in budgets, so 0.25 means eps / 4."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from unshaken.attacks.base import constant
from unshaken.attacks.gradient import Model, Objective, backprop
from unshaken.attacks.pgd import equal_steps
from unshaken.errors import InputError
from unshaken.methods.custom import UserPart
from unshaken.methods.hooks import Part
from unshaken.methods.parts.terms import distance
from unshaken.methods.step import Step
from unshaken.settings import Count, NonNegative, Positive
from unshaken.threats import Region

if TYPE_CHECKING:
    from unshaken.methods.method import Method


class TrainingAttack(Part):
    """The base of every part that makes adversarial images."""

    def __call__(self, step: Step) -> Tensor:
        """The adversarial version of the step's clean images."""
        raise NotImplementedError

    def gradient_steps(self) -> int:
        return 1

    def passes(self, method: "Method") -> int:
        return 2 * self.gradient_steps()


class Pgd(TrainingAttack):
    """Projected gradient steps. With one step it is FGSM, R-FGSM or FBF's attack."""

    kind: Literal["pgd"] = "pgd"
    steps: Count = 10
    """The number of gradient steps."""
    size: Positive | None = None
    """The size of a step. By default it is 0.25 for ten steps or more, and else 2.5 / steps."""
    start: Literal["uniform", "corner", "clean", "jitter"] = "uniform"
    noise: NonNegative = 1.0
    """The size of a uniform or corner start."""
    objective: Literal["cross-entropy", "kl", "teacher"] = "cross-entropy"
    """"kl" is the divergence from the clean output, and "teacher" that from the teacher's."""
    mode: Literal["eval", "train"] = "eval"
    """The network's mode during the attack."""

    def __call__(self, step: Step) -> Tensor:
        model = step.network.training if self.mode == "train" else step.network.evaluating
        objective, sizes = self._objective(step, model), equal_steps(self.steps, self.size)
        return step.pgd(self._start(step.region), sizes, model, objective)

    def gradient_steps(self) -> int:
        return self.steps

    def passes(self, method: "Method") -> int:
        return 2 * self.steps + (self.objective == "kl")

    def objections(self, method: "Method") -> Iterator[str]:
        if self.objective == "kl" and self.start == "clean":
            yield "KL has no gradient at the clean image. Start the attack from jitter or noise."

    def needs_teacher(self) -> bool:
        return self.objective == "teacher"

    def _objective(self, step: Step, model: Model) -> Objective | None:
        if self.objective == "cross-entropy":
            return None
        own = self.objective == "kl"
        clean = constant(model, step.images["clean"]) if own else step.teacher_logits
        return lambda logits, _: step.penalised(distance("kl", step, logits, clean), logits)

    def _start(self, region: Region) -> Tensor:
        match self.start:
            case "uniform":
                return region.uniform(self.noise)
            case "corner":
                return region.corner(self.noise)
            case "jitter":  # only to leave the clean image, where KL has no gradient
                return region.centre + 0.001 * torch.randn_like(region.centre)
            case "clean":
                return region.centre


class Noisy(TrainingAttack):
    """N-FGSM (de Jorge et al., 2022): strong noise, one step, and no projection onto the budget."""

    kind: Literal["noisy"] = "noisy"
    noise: NonNegative = 2.0
    """The size of the random start, in budgets."""
    size: Positive = 1.0
    """The size of the step, in budgets."""
    mode: Literal["eval", "train"] = "train"

    def __call__(self, step: Step) -> Tensor:
        model = step.network.training if self.mode == "train" else step.network.evaluating
        clean = step.images["clean"]
        start = (clean + step.threat.uniform(clean, self.noise)).clamp_(0, 1)
        _, gradient = backprop(step.boundary.watching(model), step.attack_loss)(start, 0)
        return step.threat.moved(start, gradient, self.size).clamp_(0, 1)


class CustomAttack(UserPart, TrainingAttack):
    """Your own training attack: a function from a `Step` to the adversarial images."""

    def __call__(self, step: Step) -> Tensor:
        images = self.call(step)
        if not isinstance(images, Tensor) or images.shape != step.images["clean"].shape:
            raise InputError(f"The attack {self.name!r} must return images shaped like the batch.")
        if step.boundary.keep and not step.boundary.has_watched:
            raise InputError(
                f"The loss reads boundary examples, and the attack {self.name!r} shows no steps. "
                "Take them with step.pgd, or call the model through step.boundary.watching(model)."
            )
        return images.detach()
