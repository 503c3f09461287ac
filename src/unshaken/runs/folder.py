"""The files of one run."""

import csv
import json
import platform
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

import unshaken
from unshaken.data import Framing
from unshaken.errors import InputError
from unshaken.models import Intake
from unshaken.runs import files
from unshaken.runs.config import Config, read_config
from unshaken.settings import Count, Settings

CONFIG, FACTS, SEEN = "config.yaml", "run.json", "seen.safetensors"


def versions() -> dict[str, str]:
    libraries = {module.__name__: str(module.__version__) for module in (unshaken, torch, numpy)}
    return libraries | {"python": platform.python_version()}


def is_run(path: str | PathLike[str]) -> bool:
    return (Path(path).expanduser() / CONFIG).is_file()


class Facts(Settings):
    """What a run found out, as opposed to what it was told."""

    image_shape: tuple[Count, Count, Count]
    classes: Count
    class_names: tuple[str, ...] | None
    sizes: dict[str, int]
    """The number of images in each split that training used."""
    hashes: dict[str, str]
    """Of the data, the validation and test images, and the starting weights."""
    versions: dict[str, str]
    framing: Framing | None = None
    """How the images were brought to their shape, unless they came in it."""
    blueprint: dict[str, Any] | None = None
    """What rebuilds a Hugging Face network without a connection."""
    best_epoch: int | None = None
    findings: tuple[str, ...] = ()
    finished: bool = False

    @property
    def intake(self) -> Intake:
        return intake_of(self.image_shape, self.framing, self.class_names)


def intake_of(shape: Sequence[int], framing: Framing | None, names: Sequence[str] | None) -> Intake:
    """What a model expects after it has trained on such images."""
    shaped = (framing or Framing(size=shape[1:])).but(channels=shape[0])
    return Intake(framing=shaped, resizes_arrays=framing is not None, class_names=names)


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.state = self.path / "state.safetensors"

    def config(self) -> Config:
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run folder: it has no {CONFIG}.")
        return Config(**read_config(self.path / CONFIG))

    def facts(self) -> Facts:
        return Facts(**files.read_json(self.path / FACTS))

    def history(self) -> list[dict[str, float]]:
        if not (path := self.path / "metrics.csv").exists() and not self.facts().finished:
            return []
        with files.reading(path), path.open(newline="", encoding="utf-8-sig") as file:
            return [{k: json.loads(v) for k, v in row.items() if v} for row in csv.DictReader(file)]

    def weights(self, which: str, live: bool = False) -> Path:
        return self.path / f"{which}{'-live' if live else ''}.safetensors"

    def seen(self) -> Tensor | None:
        """Fingerprints of the images that trained the model or chose it. Format 1 has none."""
        return files.read_tree(self.path / SEEN)["images"] if (self.path / SEEN).exists() else None

    def note_seen(self, fingerprints: Iterable[Tensor]) -> None:
        if self.seen() is None:
            files.write_tree(self.path / SEEN, {"images": torch.cat([*fingerprints]).unique()})

    def write_facts(self, facts: Facts) -> None:
        files.write(self.path / FACTS, facts.model_dump_json(indent=2) + "\n")

    def write_history(self, history: Sequence[dict[str, Any]]) -> None:
        columns = dict.fromkeys(key for row in history for key in row)
        files.write_csv(self.path / "metrics.csv", history, columns)


def run_of(weights: str | PathLike[str] | None) -> RunFolder | None:
    """The run that a weights file lies in, if it is one of that run's own."""
    path = Path(weights or "")
    ours = path.name.removesuffix(".safetensors").removesuffix("-live") in ("best", "last")
    return RunFolder(path.parent) if ours and is_run(path.parent) else None
