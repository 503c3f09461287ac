"""The result of an evaluation, and the class that assembles it from chunks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from unshaken.certification import smoothing
from unshaken.data import Images, as_floats
from unshaken.data.image_buffer import ImageBuffer
from unshaken.evaluation import corruptions, findings
from unshaken.evaluation.chunks import ChunkResult, Job
from unshaken.evaluation.plain_pgd import misleads
from unshaken.findings import Finding, to_stored
from unshaken.runs.folder import versions
from unshaken.statistics import agreement_by_chance, nearly_one_class, wilson_interval
from unshaken.threats import Threat

FORMAT = 1
GALLERY_SIZE = 8
CURVE_POINTS = 32
SMOOTHED = (
    "the smoothed classifier, with noise of {sigma:g}: {clean_accuracy:.1%} clean, "
    "{certified_accuracy:.1%} certified, {abstained:.1%} abstained"
)
OPTIONAL = ("radius", "certified", "smoothed_predictions", "smoothed_radius")
PER_IMAGE = ("predictions", "adversarial_predictions", "robust", "margin", *OPTIONAL)
SUMMED = ("robust_by_threat", "certified_by_threat", "samples", *corruptions.TALLIES)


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


class ResultBuilder:
    """Combines the chunks' results into an `Evaluation`. The examples go to an `ImageBuffer`."""

    def __init__(self, images: Images, job: Job, dtype: torch.dtype) -> None:
        self.images, self.job, self.threats = images, job, job.budgets
        self._sums: dict[str, Tensor] = {}
        self.examples = ImageBuffer(images.shape, dtype)
        self.findings: list[Finding] = []
        self._per_image: dict[str, list[Tensor]] = defaultdict(list)
        self._gallery: dict[str, list[Tensor]] = defaultdict(list)
        self._broken_by: list[str | None] = []
        self._stages: dict[str, dict[str, Any]] = {}
        self._survivors = torch.zeros(len(self.threats), dtype=torch.long)
        self._missed_by_pgd = 0

    def add(self, outcome: ChunkResult) -> None:
        shown = torch.tensor([*self._for_the_gallery(outcome)], dtype=torch.long)
        index, examples = shown + len(self.examples), outcome["examples"][shown]
        clean = as_floats(self.images.read(index), examples.dtype) if len(index) else examples
        for key, part in ("index", index), ("clean", clean.cpu()), ("adversarial", examples):
            self._gallery[key].append(part)
        self.examples.append(outcome["examples"])
        for key in outcome.keys() & PER_IMAGE:
            self._per_image[key].append(outcome[key])
        for key in outcome.keys() & SUMMED:
            self._sums[key] = outcome[key] + self._sums.get(key, 0)
        names = [*(stage["name"] for stage in outcome["stages"]), None]
        self._broken_by += [names[position] for position in outcome["broken_in"].tolist()]
        for stage in outcome["stages"]:
            total = self._stages.get(stage["name"], defaultdict(int))
            sums = {key: total[key] + value for key, value in stage.items() if key != "name"}
            self._stages[stage["name"]] = stage | sums
        self._survivors += torch.tensor(outcome["survivors"])
        self._missed_by_pgd += outcome["missed_by_pgd"]
        self.findings += outcome["findings"]

    def _for_the_gallery(self, outcome: ChunkResult) -> Iterator[int]:
        """Pick a broken image from each eighth of the data, which may be sorted by class."""
        shown = sum(map(len, self._gallery["index"]))
        for row in (outcome["broken_in"] > 0).nonzero().squeeze(1).tolist():
            if shown <= (len(self.examples) + row) * GALLERY_SIZE // len(self.images):
                shown += 1
                yield row

    @property
    def passes(self) -> int:
        attacks = sum(stage["passes"] for stage in self._stages.values())
        return attacks + int(self._sums.get("samples", 0))

    def result(self, classes: int, **rest: Any) -> Evaluation:
        per_image: dict[str, Any] = dict.fromkeys(OPTIONAL) | {
            key: torch.cat(parts) for key, parts in self._per_image.items()
        }
        labels, robust, count = self.images.labels, per_image["robust"], len(self.images)
        correct = per_image["predictions"] == labels
        found = self.findings + _prediction_findings(per_image["predictions"], labels, classes)
        if misleads(self._missed_by_pgd, count):
            found.insert(0, findings.misleading_gradients(self._missed_by_pgd, count))
        proven = per_image["certified"]
        rest |= dict.fromkeys(("corruptions", "calibration_error"))
        rest |= corruptions.summary(self._sums, count) if self.job.options.corruptions else {}
        return Evaluation(
            clean_accuracy=int(correct.sum()) / count,
            robust_accuracy=int(robust.sum()) / count,
            interval=wilson_interval(int(robust.sum()), count),
            majority_baseline=int(labels.bincount().max()) / count,
            findings=list(dict.fromkeys(found)),
            versions=versions(),
            date=datetime.now(UTC).date().isoformat(),
            eps=self.threats[0].eps,
            norm=self.threats[0].norm,
            certified_accuracy=None if proven is None else int(proven.sum()) / count,
            threats=self._by_threat(robust, proven),
            target=self.job.target,
            smoothed=self._smoothed(per_image),
            count=count,
            curve=self._curve(per_image["radius"]),
            stages=list(self._stages.values()),
            per_class=_per_class(labels, correct, robust, self.images.class_names),
            labels=labels,
            broken_by=self._broken_by,
            adversarial=self.examples[:0],
            gallery={key: torch.cat(parts) for key, parts in self._gallery.items()},
            **(rest | per_image),
        )

    def _by_threat(self, robust: Tensor, certified: Tensor | None) -> list[dict[str, Any]]:
        def shares(key: str, alone: Tensor | None) -> list[Any]:
            if alone is None:
                return [None] * len(threats)
            counts = self._sums.get(f"{key}_by_threat", alone.sum()[None])
            return [count / len(self.images) for count in counts.tolist()]

        threats = [self.threats[0], *self.job.union]
        rows = zip(threats, shares("robust", robust), shares("certified", certified), strict=True)
        return [
            {**asdict(threat), "robust_accuracy": upper, "certified_accuracy": lower}
            for threat, upper, lower in rows
        ]

    def _smoothed(self, per_image: dict[str, Any]) -> dict[str, float] | None:
        if not (sigma := self.job.options.smoothing):
            return None
        predictions, count = per_image["smoothed_predictions"], len(self.images)
        right, wide = predictions == self.images.labels, per_image["smoothed_radius"]
        return {
            "sigma": sigma,
            "confidence": 1 - smoothing.RISK,
            "clean_accuracy": int(right.sum()) / count,
            "certified_accuracy": int((right & (wide > self.threats[0].eps)).sum()) / count,
            "abstained": int((predictions == smoothing.ABSTAINS).sum()) / count,
            "samples": int(self._sums["samples"]) / count,
        }

    def _curve(self, radius: Tensor | None) -> list[dict[str, float]]:
        budgets, survivors = [threat.eps for threat in self.threats], self._survivors.tolist()
        if radius is not None:
            if len(budgets) == 1 and budgets[0]:
                budgets = [budgets[0] * n / CURVE_POINTS for n in range(CURVE_POINTS, 0, -1)]
            survivors = [int((radius > eps).sum()) for eps in budgets]
        points = zip(budgets[::-1], survivors[::-1], strict=True)
        return [{"eps": eps, "robust_accuracy": kept / len(self.images)} for eps, kept in points]


def _prediction_findings(predictions: Tensor, labels: Tensor, classes: int) -> list[Finding]:
    found = [findings.NAN_OUTPUT] if (predictions < 0).any() else []
    correct, count = int((predictions == labels).sum()), len(labels)
    low, high = wilson_interval(correct, count)
    chance = max(1 / classes, agreement_by_chance(predictions + 1, labels + 1))
    if count >= 8 and nearly_one_class(predictions + 1, labels):
        found.append(findings.CONSTANT)
    # A small sample can score at chance by luck, so the interval must also exclude a good model.
    elif count >= 8 and low <= chance and high < (1 + chance) / 2:
        found.append(findings.AT_CHANCE)
    return found


def _per_class(
    labels: Tensor, correct: Tensor, robust: Tensor, names: tuple[str, ...] | None
) -> list[dict[str, Any]]:
    counts, clean, kept = (
        labels.bincount(weights).tolist() for weights in (None, correct.double(), robust.double())
    )
    return [
        {
            "label": label,
            "name": names[label] if names and label < len(names) else str(label),
            "count": count,
            "clean_accuracy": clean[label] / count,
            "robust_accuracy": kept[label] / count,
        }
        for label, count in enumerate(counts)
        if count
    ]
