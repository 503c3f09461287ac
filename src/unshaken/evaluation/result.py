"""The result of an evaluation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any

from torch import Tensor

from unshaken.findings import Finding, to_stored
from unshaken.threats import Threat

FORMAT = 1
CURVE_POINTS = 32
SMOOTHED = (
    "the smoothed classifier, with noise of {sigma:g}: {clean_accuracy:.1%} clean, "
    "{certified_accuracy:.1%} certified, {abstained:.1%} abstained"
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Accuracies are fractions, and per-image fields keep input order."""

    clean_accuracy: float
    """The share that is classified correctly without any change."""
    robust_accuracy: float
    """The share that survived every attack: an upper bound on the truth, not a certificate."""
    certified_accuracy: float | None
    """With `certify`, the share that is proven robust: a lower bound on the truth."""
    interval: tuple[float, float]
    """The 95% confidence interval of the robust accuracy, which covers sampling error only."""
    majority_baseline: float
    """What always predicting the commonest class would score."""
    findings: list[Finding]
    """What a reader must know about these figures."""
    eps: float
    """The budget of the verdict: the largest that was asked for."""
    norm: str
    """The norm in which `eps` is measured."""
    threats: list[dict[str, Any]] = field(repr=False)
    """Each threat's own figures. With several, the others are for all at once, and `eps` and
    `norm` are those of the first."""
    target: int | None = field(repr=False)
    """The class that attacks had to reach, if any."""
    suite: str
    """The names of the suites and attacks that ran."""
    seed: int
    """The seed of the attacks and of the sample."""
    count: int
    """The number of images that were evaluated."""
    passes: int
    """The forward and backward passes that it took, counted per image."""
    seconds: float
    """The time that this call took."""
    versions: dict[str, str] = field(repr=False)
    """Those of unshaken, PyTorch, NumPy and Python."""
    model: dict[str, Any] = field(repr=False)
    """The model's name, and a hash of its weights."""
    data: dict[str, Any] = field(repr=False)
    """The images' name, shape and hash, and how they were sampled."""
    arguments: dict[str, Any] = field(repr=False)
    """What `evaluate` needs to repeat this, as plain values. A Python object is None."""
    date: str = field(repr=False)
    """The day of the evaluation, in UTC."""
    curve: list[dict[str, float]] = field(repr=False)
    """Robust accuracy at each budget that was asked for, from the smallest up. With
    `radius` and a single budget, it has 32 even steps up to that budget."""
    stages: list[dict[str, Any]] = field(repr=False)
    """For each stage: how many images it attacked and broke, and its cost."""
    per_class: list[dict[str, Any]] = field(repr=False)
    """Each class's name, count and two accuracies."""
    labels: Tensor = field(repr=False)
    """Each image's true class."""
    predictions: Tensor = field(repr=False)
    """The class predicted for each clean image."""
    adversarial_predictions: Tensor = field(repr=False)
    """The class predicted for each image of `adversarial`."""
    robust: Tensor = field(repr=False)
    """Whether each image survived."""
    broken_by: list[str | None] = field(repr=False)
    """The stage that broke the image: "clean" if it was wrong from the start."""
    margin: Tensor = field(repr=False)
    """The lowest margin (true logit minus the highest other) that any attack reached."""
    radius: Tensor | None = field(repr=False)
    """If asked for, the size of the smallest verified change: 0 for an image that is wrong as it
    is, and infinity for one that survived `eps`."""
    certified: Tensor | None = field(repr=False)
    """With `certify`, whether each image is proven robust."""
    smoothed: dict[str, float] | None = field(repr=False)
    """With `smoothing`, the figures of the smoothed classifier, which is not the model itself."""
    smoothed_predictions: Tensor | None = field(repr=False)
    """That classifier's class for each image, or -1 where it abstains."""
    smoothed_radius: Tensor | None = field(repr=False)
    """An L2 radius within which that answer holds. Sampling stops once it has reached `eps`."""
    corruptions: list[dict[str, Any]] | None = field(repr=False)
    """If asked for, the accuracy under each corruption and strength."""
    calibration_error: float | None = field(repr=False)
    """With `corruptions`, the mean gap between confidence and accuracy on the clean images."""
    adversarial: Tensor = field(repr=False)
    """The verified example, or else the input. If large, it is read from disk on demand. With
    several processes, only the first has it."""
    gallery: dict[str, Tensor] = field(repr=False)
    """A few broken images: their index, clean pixels and adversarial pixels."""

    def to_dict(self) -> dict[str, Any]:
        """Return every field except the images, as values that JSON can hold."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        del values["adversarial"], values["gallery"]
        values["margin"] = self.margin.nan_to_num()
        if self.radius is not None:  # JSON has no infinity
            values["radius"] = [r if math.isfinite(r) else None for r in self.radius.tolist()]
        plain = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in values.items()}
        return {"format": FORMAT, **plain, **to_stored(self.findings)}

    def unmet(
        self,
        robust: float | None = None,
        clean: float | None = None,
        worst_class: float | None = None,
        lower: float | None = None,
        certified: float | None = None,
    ) -> list[str]:
        """Return the reasons why the result misses these minimum values, or an empty list.

        `worst_class` is for each class's robust accuracy, and `lower` for the interval's lower end.
        """
        worst = min(self.per_class, key=lambda row: row["robust_accuracy"])
        lowest = worst["robust_accuracy"]
        floors = {
            "Robust accuracy": (self.robust_accuracy, robust),
            "Clean accuracy": (self.clean_accuracy, clean),
            f"The robust accuracy of class {worst['name']}": (lowest, worst_class),
            "The interval's lower end": (self.interval[0], lower),
            "Certified accuracy": (self.certified_accuracy or 0.0, certified),
        }
        reasons = [
            f"{name} is below the required {floor:.1%}."
            for name, (value, floor) in floors.items()
            if floor is not None and not value >= floor
        ]
        codes = {each.code for each in self.findings}
        if worst_class is not None and "untested-classes" in codes:
            reasons.append("Some classes were not tested, so the worst one is not known.")
        could_differ = self.target is None or len(self.per_class) > 1
        if (
            could_differ
            and len(self.predictions.unique()) == 1
            and "constant-predictions" not in codes
        ):
            reasons.append("Every image got the same class, as from a constant classifier.")
        voiding = dict.fromkeys(each.kind.title for each in self.findings if each.kind.voids)
        return reasons + [f"This finding voids the figures: {title}." for title in voiding]

    def __str__(self) -> str:
        low, high = self.interval
        lines = [
            f"clean accuracy   {self.clean_accuracy:6.1%}",
            f"robust accuracy  {self.robust_accuracy:6.1%}  (95% interval {low:.1%} to {high:.1%})",
            f"under {threat_of(vars(self))}, suite {self.suite}, on {self.count:,} images",
        ]
        if (proven := self.certified_accuracy) is not None:
            truth = f"between {proven:.1%} and {self.robust_accuracy:.1%}"
            lines.insert(2, f"certified        {proven:6.1%}  (so on these images it is {truth})")
        if self.data.get("framing"):
            lines[-1] += " of {1} x {2}".format(*self.data["shape"])
        if self.data["sampling"] != "all":
            how = "the first" if self.data["sampling"] == "first" else "sampled in proportion out"
            lines[-1] += f", {how} of {self.data['total']:,}"
        if len(self.curve) > 1:
            whole = self.radius is not None and len(self.curve) == CURVE_POINTS
            shown = self.curve[3::4] if whole else self.curve
            lines += [f"  eps {p['eps']:<9.4g}{p['robust_accuracy']:6.1%}" for p in shown]
        if self.radius is not None and math.isfinite(median := float(self.radius.median())):
            lines.append(f"half of the images are wrong within a change of {median:.4g}")
        return "\n".join([*lines, *self._more(), *(f"! {each}" for each in self.findings)])

    def _more(self) -> Iterator[str]:
        for row in self.threats if len(self.threats) > 1 else ():
            proven = row["certified_accuracy"]
            figures = f"{row['robust_accuracy']:6.1%}"
            figures += "" if proven is None else f", {proven:.1%} certified"
            yield f"  {Threat(row['eps'], row['norm'])!s:15}{figures}"
        if self.smoothed:
            yield SMOOTHED.format_map(self.smoothed)
        for name, rows in groupby(self.corruptions or (), lambda row: row["name"]):
            cells = (f"{row['accuracy']:6.1%} at {row['strength']:<5g}" for row in rows)
            yield f"  {name:9}{' '.join(cells)}".rstrip()
        if self.calibration_error is not None:
            yield f"calibration error {self.calibration_error:5.1%}"


def threat_of(verdict: Mapping[str, Any]) -> str:
    """Describe what a verdict's images had to survive. Earlier releases stored no `threats`."""
    rows = verdict.get("threats") or [verdict]
    text = " and ".join(str(Threat(row["eps"], row["norm"])) for row in rows)
    return text if (target := verdict.get("target")) is None else f"{text} towards class {target}"
