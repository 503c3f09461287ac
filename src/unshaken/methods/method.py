"""A training method is a value: a handful of parts that the one loop runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from unshaken.errors import InputError
from unshaken.methods.boundary import BoundaryIterate
from unshaken.methods.hooks import Part
from unshaken.methods.kinds import one_of
from unshaken.methods.parts.attacks import TrainingAttack
from unshaken.methods.parts.averaging import Averaging
from unshaken.methods.parts.guard import Guard
from unshaken.methods.parts.mixing import CutMix
from unshaken.methods.parts.optimisers import Optimiser, Sgd
from unshaken.methods.parts.perturbation import Perturbation
from unshaken.methods.parts.schedules import Schedule
from unshaken.methods.parts.selection import Selection
from unshaken.methods.parts.terms import Term
from unshaken.methods.parts.watchdog import Watchdog
from unshaken.methods.step import VIEWS, View
from unshaken.settings import About, Count, Positive, Proportion, Role, Settings

AnyAttack = Annotated[SerializeAsAny[TrainingAttack], one_of(TrainingAttack)]
AnyTerm = Annotated[SerializeAsAny[Term], one_of(Term)]
AnyOptimiser = Annotated[SerializeAsAny[Optimiser], one_of(Optimiser)]


def _with_distinct_names(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """A user's terms go by their names in metrics.csv and `run.parts`, so number the namesakes."""
    distinct, seen = list(terms), Counter[str]()
    for position, term in enumerate(terms):
        for name in term.user_code():
            seen[name] += 1
            if seen[name] > 1:
                distinct[position] = term.but(name=f"{name}_{seen[name]}")
    return tuple(distinct)


Loss = Annotated[tuple[AnyTerm, ...], Field(min_length=1), AfterValidator(_with_distinct_names)]


@dataclass(frozen=True)
class _Unchanged:
    """The settings that still have a preset's value. Two methods are equal whatever this holds."""

    names: frozenset[str] = field(default=frozenset(), compare=False)


class Method(Settings):
    """A training method. `unshaken.method` gives a preset, and `but` a changed copy."""

    name: str = "custom"
    """What reports call the method."""
    mixing: CutMix | None = None
    """Mixes the batch's images and labels, before any other part sees them."""
    attack: AnyAttack | None
    """What makes the adversarial images."""
    loss: Loss
    """The terms whose sum is minimised."""
    overshoot: Positive = 1.0
    """Training attacks get this multiple of eps. Validation and the verdict use eps itself."""
    clean_start: Annotated[Proportion, Field(lt=1)] = 0.0
    """The share of the run before the attack begins. Until then, every view is the clean image."""
    warmup: Proportion = 0.0
    """The share of the run by which the training budget has grown from zero to its full size."""
    teacher_share: Proportion = 0.7
    """If the run has a teacher, its probabilities replace this share of each label."""
    boundary: BoundaryIterate = "first-wrong"
    """Which of the attack's iterates is an image's boundary example."""
    watchdog: Watchdog | None = None
    """Replaces the attack with a stronger one once it falls short."""
    guard: Guard | None = None
    """Changes the run's course once it overfits."""
    perturbation: Perturbation | None = None
    """Adversarial weight perturbation."""
    averaging: Averaging | None = None
    """The moving average of the weights that is delivered."""
    optimiser: AnyOptimiser = Sgd()
    """`Sgd`, `Adam` or `Muon`."""
    schedule: Schedule
    """The learning rate over the run, as a share of `lr`."""
    selection: Selection = Selection()
    """How the best epoch is chosen."""
    calibrate: Annotated[
        bool | None,
        About("Fit a temperature. By default, if a loss term smooths the labels.", Role.NO_EFFECT),
    ] = None
    light_augmentation: bool = False
    """Default to shifts in place of crops."""
    fine_tuning_loss: Annotated[
        Loss | None,
        About("For a pretrained network, this replaces a preset's own `loss`.", Role.NO_EFFECT),
    ] = None
    gpu_activation: Annotated[
        str | None,
        About("The activation of the network that a GPU gets by default.", Role.NO_EFFECT),
    ] = None
    lr: Positive
    """The learning rate that the schedule multiplies."""
    epochs: Count
    """The length of a run that sets neither `epochs` nor `minutes`."""
    batch_size: Count
    """The images in a step, over all processes."""
    _unchanged: _Unchanged = PrivateAttr(default_factory=_Unchanged)

    def but(self, **changes: Any) -> Self:
        method = super().but(**changes)
        method._unchanged = _Unchanged(self._unchanged.names - changes.keys())
        if "attack" in changes and method.user_code("attack"):
            return method.with_defaults(watchdog=None)  # it would replace the user's attack
        return method

    def adding(self, *terms: Any) -> Self:
        """A copy with more loss terms: parts, or functions from a `Step` to a scalar."""
        return self.but(loss=(*self.loss, *terms))

    def as_preset(self, name: str) -> Self:
        preset = self.but(name=name)
        preset._unchanged = _Unchanged(frozenset(type(self).model_fields))
        return preset

    def with_defaults(self, **values: Any) -> Self:
        """A copy with these values, wherever the user has left a preset's own."""
        return self.but(**{key: values[key] for key in values.keys() & self._unchanged.names})

    def parts(self) -> dict[str, Part]:
        """Every part, at any depth, by its place: attack, loss.0, loss.0.weight and so on."""
        return dict(_parts_in(self, ""))

    def user_code(self, place: str = "") -> list[tuple[str, Any]]:
        """The names and functions of the user's parts, in this place or anywhere."""
        inside = (part for at, part in self.parts().items() if at.startswith(place))
        return [pair for part in inside for pair in part.user_code().items()]

    @property
    def views(self) -> list[View]:
        """The images that the loss reads, in the order of their passes."""
        named = {view for term in self.loss for view in term.reads(self.attack is not None)}
        return [view for view in VIEWS if view in named] or ["clean"]

    @property
    def layers(self) -> list[str]:
        """The layers whose features some part reads."""
        return [*dict.fromkeys(n for part in self.parts().values() for n in part.feature_layers())]

    @property
    def calibrates(self) -> bool:
        smooths = any(term.smooths_labels() for term in self.loss)
        return smooths if self.calibrate is None else self.calibrate

    def budget_share(self, progress: float) -> float:
        """How much of the training budget the attack has at this share of the run."""
        if progress < self.clean_start:
            return 0.0
        rise = self.warmup - self.clean_start
        return (progress - self.clean_start) / rise if progress < self.warmup else 1.0

    @property
    def needs_teacher(self) -> bool:
        return any(part.needs_teacher() for part in self.parts().values())

    def certificates(self, eps: float) -> dict[str, Any]:
        """The options of `evaluate` that give the certificates which it trains for."""
        return {k: v for part in self.parts().values() for k, v in part.certified_by(eps).items()}

    def check_teacher(self, teacher: object) -> None:
        if teacher is None and self.needs_teacher:
            raise InputError(
                f"{self.name!r} learns from a teacher. Give a robust model as teacher."
            )

    @property
    def passes(self) -> int:
        """The forward and backward passes per image in a usual step."""
        own = (*self.loss, *(value for _, value in self if isinstance(value, Part)))
        return 2 * len(self.views) + sum(part.passes(self) for part in own)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        for reason in self._objections():
            raise InputError(f"This mixture cannot train: {reason}")
        return self

    def _objections(self) -> Iterator[str]:
        if self.attack is None and self.views != ["clean"]:
            yield f"the loss reads {self.views[0]} images, but no attack makes any. Add an attack."
        if self.attack is not None and self.views == ["clean"]:
            yield "no loss term reads the attack's images. Add one, or set attack to null."
        if not any(term.reads_labels for term in self.loss):
            yield "no loss term reads the labels. Add a cross-entropy term."
        for part in self.parts().values():
            yield from part.objections(self)


def _parts_in(value: object, place: str) -> Iterator[tuple[str, Part]]:
    if isinstance(value, Part):
        yield place, value
    if isinstance(value, Settings | tuple):
        for key, inner in value if isinstance(value, Settings) else enumerate(value):
            if key != "fine_tuning_loss":  # which takes no part until it becomes the loss
                yield from _parts_in(inner, f"{place}.{key}" if place else str(key))
