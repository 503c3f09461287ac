"""The rows of a study that name runs which have finished, in place of settings to train with."""

from collections.abc import Iterator, Mapping
from typing import Any

from unshaken.config import FROM_PYTHON, Config
from unshaken.errors import InputError
from unshaken.runs import RunFolder
from unshaken.runs.loading import built_in_model
from unshaken.studies.format import OF_THE_TEST
from unshaken.threats import Threat


def finished_runs(row: Mapping[str, Any]) -> Iterator[tuple[RunFolder, Config]]:
    """Yield each run of the row, and its config with the row's data and threat in place."""
    stated = dict(row)
    folders = named if isinstance(named := stated.pop("run"), list) else [named]
    if not folders or not all(isinstance(each, str) for each in folders):
        raise InputError("run must name a run folder, or a list with one for each seed.")
    if idle := stated.keys() - {*OF_THE_TEST, "model"}:
        raise InputError(f"A finished run is not trained again, so {min(idle)} does not apply.")
    runs = [RunFolder(folder) for folder in folders]
    if len({run.path.resolve() for run in runs}) < len(runs):
        raise InputError("A run is listed twice, which would count one run as two.")
    return ((run, _config(run, stated)) for run in runs)


def _config(run: RunFolder, stated: dict[str, Any]) -> Config:
    saved = run.config()
    if not run.info().finished:
        raise InputError(f"{run.path} has not finished. Resume it first.")
    if "data" not in stated and saved.data == FROM_PYTHON:
        raise InputError(f"{run.path} was trained on Python objects. Give the row its data.")
    if "norm" in stated and stated["norm"] != saved.norm and "eps" not in stated:
        raise InputError(f"{run.path} has no budget for the norm {stated['norm']}. Give eps too.")
    changes: dict[str, Any] = {"model": stated.get("model") or built_in_model(run, saved)}
    if "eps" in stated:
        changes |= {"threats": (), "norm": "linf"}
    config = saved.but(**changes | stated)
    for text in config.threats:
        Threat.from_text(text)
    return config
