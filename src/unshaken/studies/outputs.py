"""The files that a study's tables and figures are written to."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unshaken import migrations
from unshaken.config import StudyOptions
from unshaken.errors import InputError
from unshaken.reports.plots import Chart
from unshaken.runs import files
from unshaken.user_code.sources import file_digest

SUFFIXES = (".html", ".md", ".tex", ".csv")


class Outputs:
    """Writes a study's tables. It replaces only unedited files from a call with equal options."""

    def __init__(self, folder: Path, name: str, options: StudyOptions) -> None:
        self._overrides = options.model_dump(
            mode="json", exclude_defaults=True, exclude={"scale", "device", "maths"}
        )
        self.stem = folder / (name + (f"-scale-{options.scale:g}" if options.scale < 1 else ""))
        taken = any(path.exists() for path in self.paths.values())
        if self._overrides and taken and self._manifest()["departures"] != self._overrides:
            tag = hashlib.sha256(json.dumps(self._overrides).encode()).hexdigest()[:6]
            self.stem = self.stem.with_name(f"{self.stem.name}-part-{tag}")

    @property
    def paths(self) -> dict[str, Path]:
        return {suffix: Path(f"{self.stem}{suffix}") for suffix in SUFFIXES}

    @property
    def figures(self) -> Path:
        return Path(f"{self.stem}-figures")

    def check_free(self, others: Iterable[Path] = ()) -> None:
        ours = self._manifest()["digests"]
        for path in (*self.paths.values(), *others):
            if path.exists() and not (path.is_file() and file_digest(path) in ours):
                raise InputError(
                    f"{path} already exists, and is not as this study wrote it. Move it, or choose "
                    "another output folder."
                )

    def write(self, texts: Mapping[str, str], charts: Sequence[Chart] | None) -> list[Path]:
        """Write the tables, and replace the figures unless `charts` is None. Return the figures."""
        figures = dict(self._figure_files(charts or ()))
        contents = {self.paths[suffix]: text.encode() for suffix, text in texts.items()} | figures
        self.check_free(figures)
        present = (*self.paths.values(), *self.figures.glob("*"))
        digests = {path: file_digest(path) for path in present if path.is_file()}
        known = self._manifest()["digests"]
        ours = {path: digest for path, digest in digests.items() if digest in known}
        # The manifest goes first, with the old and new digests, so that a crash is harmless.
        new = [hashlib.sha256(content).hexdigest() for content in contents.values()]
        manifest = {"departures": self._overrides, "digests": [*ours.values(), *new]}
        files.write_json(self._manifest_path, manifest)
        for path, content in contents.items():
            path.parent.mkdir(exist_ok=True)
            files.write(path, content)
        for outdated in ours.keys() - contents.keys() if charts is not None else ():
            outdated.unlink()
        return [*figures]

    def _figure_files(self, charts: Sequence[Chart]) -> Iterator[tuple[Path, bytes]]:
        for number, chart in enumerate(charts, 1):
            words = re.findall("[a-z0-9]+", chart.title.lower())
            name = "-".join([str(number), *words])[:60]
            yield self.figures / f"{name}.svg", chart.svg
            yield self.figures / f"{name}.pdf", chart.drawn("pdf")
            yield (
                self.figures / f"{name}.tex",
                chart.as_latex(f"{self.figures.name}/{name}").encode(),
            )

    @property
    def _manifest_path(self) -> Path:
        return self.stem.with_name(f".{self.stem.name}.json")

    def _manifest(self) -> dict[str, Any]:
        if self._manifest_path.exists():
            return files.read_json(self._manifest_path)
        ours = [path for path in self.paths.values() if migrations.is_study_table(path)]
        return {"departures": {}, "digests": [*map(file_digest, ours)]}
