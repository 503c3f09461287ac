"""A training method is a value: a handful of parts that the one loop runs."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from unshaken.errors import InputError
from unshaken.methods.boundary import BoundaryIterate
from unshaken.methods.parts.attacks import Guidance, Hybrid, Pgd, TrainingAttack, TwoStep
from unshaken.methods.parts.averaging import Averaging
from unshaken.methods.parts.guard import Guard
from unshaken.methods.parts.optimisers import Optimiser, Sgd
from unshaken.methods.parts.perturbation import Perturbation
from unshaken.methods.parts.schedules import Cyclic, Schedule, Weight
from unshaken.methods.parts.selection import Selection
from unshaken.methods.parts.terms import Consistency, CrossEntropy, Custom, Ensembling, Mart, Term
from unshaken.methods.parts.watchdog import Watchdog
from unshaken.methods.step import VIEWS, View
from unshaken.settings import Count, Positive, Proportion, Settings


class Method(Settings):
    name: str = "custom"
    attack: TrainingAttack | None
    loss: Annotated[tuple[Term, ...], Field(min_length=1)]
    overshoot: Positive = 1.0
    """Training attacks get this multiple of eps. Validation and the verdict use eps itself."""
    warmup: Proportion = 0.0
    """The share of the run over which the training budget grows from zero."""
    boundary: BoundaryIterate = "first-wrong"
    """Which of the attack's iterates is an image's boundary example."""
    watchdog: Watchdog | None = None
    guard: Guard | None = None
    perturbation: Perturbation | None = None
    averaging: Averaging | None = None
    optimiser: Optimiser = Sgd()
    schedule: Schedule
    """Of the learning rate, as a share of `lr`."""
    selection: Selection = Selection()
    calibrate: bool | None = None
    """Fit the delivered model's temperature. By default, if a loss term smooths the labels."""
    light_augmentation: bool = False
    """Which default applies when the run names no augmentation."""
    lr: Positive
    epochs: Count
    batch_size: Count

    def adding(self, *terms: Any) -> Self:
        """A copy with more loss terms: parts, or functions from a `Step` to a scalar."""
        return self.but(loss=(*self.loss, *terms))

    @property
    def views(self) -> list[View]:
        """The images that the loss reads, in the order of their passes."""
        named = {view for term in self.loss for view in term.views}
        if self.attack and any(isinstance(t, Custom) and not t.views for t in self.loss):
            named.add("adversarial")
        return [view for view in VIEWS if view in named] or ["clean"]

    @property
    def calibrates(self) -> bool:
        smooths = any(getattr(term, "smoothing", 0) for term in self.loss)
        return smooths if self.calibrate is None else self.calibrate

    @property
    def ensembling(self) -> Ensembling | None:
        return next((term for term in self.loss if isinstance(term, Ensembling)), None)

    @property
    def consistency_weight(self) -> Weight | None:
        """The weight of the term that measures the same distance as the attack."""
        distance = self.attack.distance if isinstance(self.attack, Guidance) else None
        terms = (term for term in self.loss if isinstance(term, Consistency))
        return next((term.weight for term in terms if term.distance == distance), None)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        for reason in self._objections():
            raise InputError(f"This mixture cannot train: {reason}")
        return self

    def _objections(self) -> Iterator[str]:
        attack = self.attack
        if attack is None and self.views != ["clean"]:
            yield f"the loss reads {self.views[0]} images, but no attack makes any. Add an attack."
        if attack is not None and self.views == ["clean"]:
            yield "no loss term reads the attack's images. Add one, or set attack to null."
        if not any(isinstance(term, CrossEntropy | Mart | Custom) for term in self.loss):
            yield "no loss term reads the labels. Add a cross-entropy term."
        if sum(isinstance(term, Ensembling) for term in self.loss) > 1:
            yield "two ensembling terms would share their tables. List all views in one term."
        if attack is None and self.perturbation and self.perturbation.objective != "training-loss":
            yield (
                "the weight perturbation climbs the loss of adversarial images, but no attack "
                "makes any. Add an attack, or set its objective to training-loss."
            )
        if self.watchdog and attack is None:
            yield "the watchdog audits an attack, and there is none. Set watchdog to null."
        if isinstance(attack, Pgd) and attack.objective == "kl" and attack.start == "clean":
            yield "KL has no gradient at the clean image. Start the attack from jitter or noise."
        unweighted = isinstance(attack, Guidance) and attack.weight is None
        if unweighted and self.consistency_weight is None:
            yield (
                "the attack takes its weight from a consistency term with the same distance, "
                "and the loss has none. Add one, or give the attack its own weight."
            )
        if isinstance(attack, Hybrid) and not isinstance(self.schedule, Cyclic):
            yield "the hybrid attack acts while a cyclic learning rate falls. Use that schedule."
        needs_average = isinstance(attack, TwoStep) and attack.first_on == "delivered-average"
        if needs_average and self.averaging is None:
            yield "the attack starts on the delivered average, but there is none. Add averaging."
