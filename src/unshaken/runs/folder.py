"""Read and write the files of one training run."""

import platform
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

import unshaken
from unshaken import findings, migrations
from unshaken.config import ResolvedConfig
from unshaken.data import Images, Resize
from unshaken.errors import InputError
from unshaken.findings import Finding, finding
from unshaken.models import Preprocessing, Provenance
from unshaken.runs import files, history
from unshaken.runs.config_file import read_config
from unshaken.settings import Count, Settings

CONFIG, INFO = "config.yaml", "run.json"
SEEN, SPLITS, PARTS = "seen.safetensors", "splits.safetensors", "parts.safetensors"
UNFINISHED = finding(
    "unfinished", "training has not reached its end, and these are its weights so far."
)


def versions() -> dict[str, str]:
    libraries = {module.__name__: str(module.__version__) for module in (unshaken, torch, numpy)}
    return libraries | {"python": platform.python_version()}


def is_run(path: str | PathLike[str]) -> bool:
    return (Path(path).expanduser() / CONFIG).is_file()


class RunInfo(Settings):
    """This is run.json: what a run found out, as opposed to the settings in its config."""

    image_shape: tuple[Count, Count, Count]
    classes: Count
    class_names: tuple[str, ...] | None
    sizes: dict[str, int]
    """This counts the images in each split that training used."""
    hashes: dict[str, str]
    """These identify the data, the validation and test images, and the starting weights."""
    versions: dict[str, str]
    resize: Resize | None = None
    """This brought the images to their shape. It is None if they already had it."""
    blueprint: dict[str, Any] | None = None
    """This config rebuilds a Hugging Face network offline."""
    method: str | None = None
    """Reports use this name for the method, if it differs from the one in the config."""
    structure: str | None = None
    """This hash of the printed network tells which runs differ only in their seed."""
    bgr: bool = False
    """The network takes its channels reversed."""
    best_epoch: int | None = None
    findings: tuple[str, ...] = ()
    finding_codes: tuple[str, ...] = ()
    finished: bool = False

    @property
    def found(self) -> list[Finding]:
        """Return the findings, with one more if the run is unfinished."""
        return [*findings.from_stored(dict(self)), *([] if self.finished else [UNFINISHED])]

    @property
    def preprocessing(self) -> Preprocessing:
        return preprocessing_of(self.image_shape, self.resize, self.class_names)


def preprocessing_of(
    shape: Sequence[int], resize: Resize | None, names: Sequence[str] | None
) -> Preprocessing:
    """Return the preprocessing of a model that has trained on such images."""
    shaped = (resize or Resize(size=shape[1:])).but(channels=shape[0])
    return Preprocessing(resize=shaped, resizes_arrays=resize is not None, class_names=names)


class RunFolder:
    """This gives access to a run's config, metrics, weights and checkpoint."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.state = self.path / "state.safetensors"

    def config(self) -> ResolvedConfig:
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run folder: it has no {CONFIG}.")
        return ResolvedConfig(**read_config(self.path / CONFIG))

    def info(self) -> RunInfo:
        return RunInfo(**migrations.preprocessing(read_with_findings(self.path / INFO)))

    def history(self) -> list[dict[str, float]]:
        finished = self.info().finished
        begun = finished or (self.path / history.METRICS).exists()
        return history.read_table(self.path, finished) if begun else []

    def weights(self, which: str, live: bool = False) -> Path:
        return self.path / f"{which}{'-live' if live else ''}.safetensors"

    def provenance(self) -> Provenance:
        info, path = self.info(), self.path / SEEN
        known = Provenance().with_findings(info.found)
        if not path.exists():
            return known.but(digests=migrations.seen_splits(dict(self.config()), info.hashes))
        seen = files.read_tree(path)
        return known.but(digests=seen.get("digests", ())).having_seen(seen["images"])

    def write_seen(self, provenance: Provenance) -> None:
        files.write_tree(
            self.path / SEEN, {"images": provenance.seen, "digests": provenance.digests}
        )

    def split_rows(
        self, labels: Tensor, validation: Images | None = None, most: int | None = None
    ) -> dict[str, Tensor]:
        """Return the rows of each split. The arguments are needed only for older formats."""
        if (self.path / SPLITS).exists():
            return files.read_tree(self.path / SPLITS)
        return migrations.split_rows(dict(self.config()), labels, validation, most)

    def write_info(self, info: RunInfo) -> None:
        files.write(self.path / INFO, info.model_dump_json(indent=2) + "\n")


def read_with_findings(path: Path) -> dict[str, Any]:
    with files.reading(path):
        return migrations.findings(files.read_json(path))


def run_of(weights: str | PathLike[str] | None) -> RunFolder | None:
    """Return the run that wrote this weights file, if the file is still in its folder."""
    path = Path(weights or "").expanduser().resolve()
    ours = path.name.removesuffix(".safetensors").removesuffix("-live") in ("best", "last")
    return RunFolder(path.parent) if ours and is_run(path.parent) else None
