"""One self-contained page about a run or an evaluation."""

import base64
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.torch import load_file
from torch import Tensor

from unshaken.errors import InputError
from unshaken.evaluation.pictures import encode_png
from unshaken.evaluation.store import GALLERY, VERDICT
from unshaken.progress import duration
from unshaken.reports.plots import line_chart
from unshaken.runs import RunFolder, files, is_run
from unshaken.threat import Threat

REPORT = "report.html"
VALIDATION_LINES = {
    "val_clean_accuracy": "clean",
    "val_robust_accuracy": "robust (quick attack)",
    "live_val_clean_accuracy": "clean, live weights",
    "live_val_robust_accuracy": "robust, live weights",
}
TRAINING_LINES = {
    "true_class_probability": "true-class probability",
    "loss_0.0_share": "share with loss below 0.5",
}


def report(folder: str | PathLike[str]) -> Path:
    """Write report.html into the folder of a run or an evaluation, and return its path."""
    path = Path(folder).expanduser()
    verdict = files.read_json(path / VERDICT) if (path / VERDICT).exists() else None
    run = RunFolder(path) if is_run(path) else None
    if verdict is None and run is None:
        raise InputError(f"{path} holds neither a run nor an evaluation. Check the path.")
    templates = Environment(
        loader=PackageLoader("unshaken.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format, "duration": duration}
    history = run.history() if run else []
    page = templates.get_template("report.html.jinja").render(
        title=path.resolve().name,
        verdict=verdict,
        threat=verdict and Threat(verdict["eps"], verdict["norm"]),
        gallery=list(_gallery(path, verdict)) if verdict else [],
        charts=dict(_charts(history, verdict)),
        history=history,
        config=run and run.config(),
        facts=run and run.facts(),
    )
    files.write(path / REPORT, page)
    return path / REPORT


def _charts(history: list[dict[str, float]], verdict: Any) -> Iterator[tuple[str, str]]:
    def over_epochs(lines: dict[str, str], percent: bool) -> str:
        shown = {
            name: [row[key] for row in history] for key, name in lines.items() if key in history[0]
        }
        return _embed("svg+xml", line_chart([r["epoch"] for r in history], "epoch", shown, percent))

    if verdict and len(curve := verdict["curve"]) > 1:
        lines = {"robust": [point["robust_accuracy"] for point in curve]}
        chart = line_chart([point["eps"] for point in curve], "eps", lines, percent=True)
        yield "Robust accuracy against the budget", _embed("svg+xml", chart)
    if history:
        yield "Accuracy on validation images", over_epochs(VALIDATION_LINES, percent=True)
        yield "Training loss", over_epochs({"loss": "loss"}, percent=False)
        yield "Fit to the training examples", over_epochs(TRAINING_LINES, percent=True)


def _gallery(path: Path, verdict: dict[str, Any]) -> Iterator[dict[str, Any]]:
    names = verdict["data"]["class_names"] or []

    def name(label: int) -> str:
        return names[label] if 0 <= label < len(names) else f"class {label}"

    with files.reading(path / GALLERY):
        kept = load_file(path / GALLERY)
    rows = zip(kept["index"].tolist(), kept["clean"], kept["adversarial"], strict=True)
    for index, clean, adversarial in rows:
        change = adversarial - clean
        yield {
            "index": index,
            "label": name(verdict["labels"][index]),
            "prediction": name(verdict["adversarial_predictions"][index]),
            "clean": _picture(clean),
            "change": _picture(0.5 + change / (2 * change.abs().max().clamp_min(1e-12))),
            "adversarial": _picture(adversarial),
        }


def _picture(image: Tensor) -> str:
    visible = image[:3] if len(image) >= 3 else image[:1]
    return _embed("png", encode_png((visible * 255).round().byte()))


def _embed(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
