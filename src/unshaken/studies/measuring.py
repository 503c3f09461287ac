"""Take one measurement on a finished run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from unshaken import models
from unshaken.config import ModelOptions
from unshaken.data import open_data
from unshaken.distributed import World
from unshaken.errors import InputError, choose
from unshaken.evaluation.api import evaluate
from unshaken.evaluation.masking import masking_curves
from unshaken.evaluation.result import threat_of
from unshaken.findings import to_stored
from unshaken.runs import RunFolder, files, load
from unshaken.runs.loaded_model import LoadedModel
from unshaken.studies.format import Measure
from unshaken.studies.study_plan import MeasurementJob, TrainingJob

MeasurementResult = dict[str, Any]
"""A `value`, and perhaps the `threat`, `suite`, number of `images`, `findings` and `curves`."""


def run_measurement(
    job: MeasurementJob, runs: Path, scratch: Path, world: World, progress: bool
) -> MeasurementResult:
    """Measure one cell for one seed. An attack keeps its chunks in `scratch`, so it can resume."""
    measure, config, run = job.measure, job.run.config, RunFolder(job.run.folder(runs))
    if measure.metric:
        return {"value": _metric(measure.metric, run.history())}
    weights = None
    if measure.averaged is not None:
        weights = scratch / "mixed.safetensors"
        world.on_leader(lambda: _write_mixed_weights(run, measure, scratch / "mixed.safetensors"))
    options = {"network": _own_code(job.run), "which": measure.which, "live": measure.live}
    loaded = LoadedModel(run.path, ModelOptions(weights=weights, **options), config.data)
    shared: dict[str, Any] = {"limit": measure.limit, "seed": config.seed, "device": config.device}
    # Data without a test split is the run's own, if it held test images out.
    if job.run.finished and (not config.test or open_data(config.data).has_test_split):
        shared["data"] = config.data
    threats = measure.threats or config.threats
    if job.run.finished and (measure.masking or not threats):
        shared |= {"eps": config.eps, "norm": config.norm}
    if not measure.balanced:
        shared |= {"limit": None, "first": measure.limit}
    if measure.masking:
        curves = world.on_leader(
            lambda: masking_curves(loaded, steps=measure.masking or 1, **shared)
        )
        return {
            "value": curves.pgd_accuracy[-1][1],
            **to_stored(curves.findings),
            "curves": asdict(curves),
            "suite": f"FGSM and PGD-{measure.masking}",
            "threat": f"{config.norm.capitalize()} at growing budgets",
            "images": curves.count,
        }
    if measure.attack:
        source: nn.Module | None = None
        if job.source:
            source = load(runs / job.source.key, model=_own_code(job.source))
        shared |= {"suite": measure.suite(source), "out": scratch / "evaluation"}
        shared |= {"threats": threats, "certify": measure.certify}
    else:
        shared["eps"] = 0
    result = evaluate(loaded, **shared, batch_size=config.micro_batch_size, progress=progress)
    figures: MeasurementResult = {
        "value": result.robust_accuracy,
        "certified": result.certified_accuracy,
    }
    figures |= {"threat": threat_of(vars(result)), "suite": result.suite} if measure.attack else {}
    return figures | {"images": result.count, **to_stored(result.findings)}


def _own_code(run: TrainingJob) -> str | None:
    """Return the model's name if it runs code, which is trusted as the user chose the study."""
    return run.config.model if run.config.model and models.runs_code(run.config.model) else None


def _metric(name: str, history: list[dict[str, float]]) -> float:
    last = history[-1]
    derived = {"hours": last["seconds"] / 3600, "seconds_per_epoch": last["seconds"] / len(history)}
    return choose("metric", name, last | derived)


def _write_mixed_weights(run: RunFolder, measure: Measure, path: Path) -> None:
    if not run.weights(measure.which, live=True).exists():
        raise InputError("`averaged` needs a method that averages its weights.")
    live, averaged = (load_file(run.weights(measure.which, live)) for live in (True, False))
    for layer in measure.averaged or ():
        if not (keys := [key for key in averaged if f"{key}.".startswith(f"{layer}.")]):
            raise InputError(f"The network has no layer called {layer}.")
        live |= {key: averaged[key] for key in keys}
    files.write_tensors(path, live)
