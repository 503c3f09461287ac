"""The files that a study's tables are written to."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unshaken import migrations
from unshaken.config import StudyOptions
from unshaken.errors import InputError
from unshaken.runs import files
from unshaken.user_code.sources import file_digest

SUFFIXES = (".html", ".md", ".tex", ".csv")


class Outputs:
    """Writes a study's tables. It replaces only unedited files from a call with equal options."""

    def __init__(self, folder: Path, name: str, options: StudyOptions) -> None:
        self._overrides = options.model_dump(
            mode="json", exclude_defaults=True, exclude={"scale", "device"}
        )
        self.stem = folder / (name + (f"-scale-{options.scale:g}" if options.scale < 1 else ""))
        taken = any(path.exists() for path in self.paths.values())
        if self._overrides and taken and self._manifest()["departures"] != self._overrides:
            tag = hashlib.sha256(json.dumps(self._overrides).encode()).hexdigest()[:6]
            self.stem = self.stem.with_name(f"{self.stem.name}-part-{tag}")

    @property
    def paths(self) -> dict[str, Path]:
        return {suffix: Path(f"{self.stem}{suffix}") for suffix in SUFFIXES}

    def check_free(self) -> None:
        ours = self._manifest()["digests"]
        for path in self.paths.values():
            if path.exists() and not (path.is_file() and file_digest(path) in ours):
                raise InputError(
                    f"{path} already exists, and is not as this study wrote it. Move it, or choose "
                    "another output folder."
                )

    def write(self, texts: Mapping[str, str]) -> None:
        """Write the manifest first, with the old and new digests, so that a crash is harmless."""
        self.check_free()
        digests = [file_digest(path) for path in self.paths.values() if path.exists()]
        digests += [hashlib.sha256(text.encode()).hexdigest() for text in texts.values()]
        files.write_json(self._manifest_path, {"departures": self._overrides, "digests": digests})
        for suffix, text in texts.items():
            files.write(self.paths[suffix], text)

    @property
    def _manifest_path(self) -> Path:
        return self.stem.with_name(f".{self.stem.name}.json")

    def _manifest(self) -> dict[str, Any]:
        if self._manifest_path.exists():
            return files.read_json(self._manifest_path)
        ours = [path for path in self.paths.values() if migrations.is_study_table(path)]
        return {"departures": {}, "digests": [*map(file_digest, ours)]}
