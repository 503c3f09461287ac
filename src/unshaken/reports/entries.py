"""Read the folders that a report covers."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from unshaken.config import Config
from unshaken.errors import InputError
from unshaken.evaluation import result
from unshaken.evaluation.png import encode_png
from unshaken.evaluation.store import GALLERY, VERDICT
from unshaken.reports.commands import evaluation_command
from unshaken.runs import RunFolder, RunInfo, files, is_run
from unshaken.runs.config_file import as_yaml


@dataclass(frozen=True)
class Entry:
    """The contents of one run or evaluation folder, as a report needs them."""

    name: str
    path: Path
    verdict: dict[str, Any] | None
    config: Config | None
    info: RunInfo | None
    history: list[dict[str, float]]

    @property
    def threat(self) -> str | None:
        return result.threat_of(self.verdict) if self.verdict else None

    @property
    def method(self) -> str:
        return (self.info.method or self.config.method) if self.info and self.config else ""

    @property
    def config_text(self) -> str:
        return as_yaml(self.config) if self.config else ""

    @property
    def commands(self) -> list[str]:
        """Evaluations of earlier releases did not keep their arguments."""
        config = self.path.resolve() / "config.yaml"
        training = [shlex.join(["unshaken", "train", "--config", str(config)])] * bool(self.config)
        arguments = (self.verdict or {}).get("arguments")
        return training + ([evaluation_command(arguments)] if arguments else [])

    @property
    def findings(self) -> Sequence[str]:
        return self.verdict["findings"] if self.verdict else self.info.found if self.info else ()

    @property
    def best_row(self) -> dict[str, float] | None:
        epoch = self.info.best_epoch if self.info else None
        return next((row for row in self.history if row["epoch"] == epoch), None)

    def gallery(self) -> Iterator[dict[str, Any]]:
        """Yield a few broken images, as PNG bytes with their classes."""
        if not (verdict := self.verdict):
            return
        names, paths = verdict["data"]["class_names"] or [], verdict["data"].get("files")
        rows_in_data = verdict["data"].get("indices") or range(verdict["count"])

        def name(label: int) -> str:
            return names[label] if 0 <= label < len(names) else f"class {label}"

        with files.reading(self.path / GALLERY):
            kept = load_file(self.path / GALLERY)
        rows = zip(kept["index"].tolist(), kept["clean"], kept["adversarial"], strict=True)
        for index, clean, adversarial in rows:
            change = adversarial - clean
            yield {
                "index": index,
                "name": _file_name(paths[index]) if paths else f"Image {rows_in_data[index]}",
                "label": name(verdict["labels"][index]),
                "prediction": name(verdict["adversarial_predictions"][index]),
                "clean": _picture(clean),
                "change": _picture(0.5 + change / (2 * change.abs().max().clamp_min(1e-12))),
                "adversarial": _picture(adversarial),
            }


def read_entries(folders: Sequence[Path]) -> list[Entry]:
    """Read each folder. An entry takes its folder's name, or its path if two names are equal."""
    uses = Counter(folder.resolve().name for folder in folders)
    names = (f.resolve().name if uses[f.resolve().name] == 1 else str(f) for f in folders)
    return list(map(_read, names, folders))


def _read(name: str, path: Path) -> Entry:
    verdict = files.read_json(path / VERDICT) if (path / VERDICT).exists() else None
    if verdict and verdict.get("format") != result.FORMAT:
        raise InputError(
            f"{path / VERDICT} is from a newer release, or not ours. Upgrade unshaken."
        )
    if is_run(path):
        run = RunFolder(path)
        return Entry(name, path, verdict, run.config(), run.info(), run.history())
    if verdict is None:
        raise InputError(f"{path} holds neither a run nor an evaluation. Check the path.")
    return Entry(name, path, verdict, None, None, [])


def _file_name(path: str) -> str:
    """With its folder, since classes often reuse their pictures' names."""
    return Path(*Path(path).parts[-2:]).as_posix()


def _picture(image: Tensor) -> bytes:
    visible = image[:3] if len(image) >= 3 else image[:1]
    return encode_png((visible * 255).round().byte())
