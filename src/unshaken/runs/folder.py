"""The files of one run."""

import csv
import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy
import torch

import unshaken
from unshaken.errors import InputError
from unshaken.runs import files
from unshaken.runs.config import Config, read_config
from unshaken.settings import Count, Settings

CONFIG, FACTS = "config.yaml", "run.json"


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
    """Of the data, the validation images and the starting weights."""
    versions: dict[str, str]
    best_epoch: int | None = None
    findings: tuple[str, ...] = ()
    finished: bool = False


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
        path = self.path / "metrics.csv"
        with files.reading(path), path.open(newline="", encoding="utf-8-sig") as file:
            return [{k: json.loads(v) for k, v in row.items() if v} for row in csv.DictReader(file)]

    def weights(self, which: str, live: bool = False) -> Path:
        return self.path / f"{which}{'-live' if live else ''}.safetensors"

    def write_facts(self, facts: Facts) -> None:
        files.write(self.path / FACTS, facts.model_dump_json(indent=2) + "\n")

    def write_history(self, history: Sequence[dict[str, Any]]) -> None:
        columns = dict.fromkeys(key for row in history for key in row)
        files.write_csv(self.path / "metrics.csv", history, columns)

    @contextmanager
    def training(self, config: Config, facts: Facts, resuming: bool) -> Iterator[None]:
        """Hold the folder for a new run, or for the unfinished run with these same settings."""
        # Resuming replaces the starting weights, so any copy of the network will do.
        hashes = {k: v for k, v in facts.hashes.items() if not (resuming and k == "model")}
        self._check_free(config, hashes)  # first, so that a refusal leaves not even a lock behind
        with files.claimed(self.path):
            self._check_free(config, hashes)
            files.write(self.path / CONFIG, config.as_yaml())
            if not self.state.exists():
                self.write_facts(facts)
            yield

    def _check_free(self, config: Config, hashes: dict[str, str]) -> None:
        def refuse(reason: str) -> InputError:
            return InputError(f"{self.path} {reason} Choose another output folder.")

        if not files.contents(self.path):
            return
        if not {CONFIG, FACTS} <= files.contents(self.path):
            raise refuse("already exists and is not empty.")
        stored, saved = self.facts(), self.config().model_dump(mode="json")
        if stored.finished:
            raise refuse("already holds a finished run, which is never overwritten.")
        # The data may have moved, and the machine may be another. Hashes show what matters.
        wanted = config.model_dump(mode="json", exclude={"data", "device", "precision"})
        changed = [key for key in wanted if wanted[key] != saved[key]]
        changed = changed or [key for key in hashes if hashes[key] != stored.hashes.get(key)]
        if changed:
            raise refuse(f"holds an unfinished run that differs in: {', '.join(changed)}.")
