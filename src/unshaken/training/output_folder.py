"""Decide whether a run may write to a folder: a new one, or one where the same run began."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from unshaken.config import Config, ResolvedConfig
from unshaken.errors import InputError
from unshaken.runs import RunFolder, RunInfo, files
from unshaken.runs.config_file import as_yaml
from unshaken.runs.folder import CONFIG, INFO, SEEN, SPLITS
from unshaken.settings import Role
from unshaken.training.method_choice import saved_method, saved_parts
from unshaken.training.plan import Plan


@dataclass(frozen=True)
class OutputFolder:
    """Where a run is to be written, and under which conditions."""

    path: Path
    numbered: bool = False
    """If `path` is taken by another run, try PATH-2, PATH-3 and so on."""
    resuming: bool = False
    """The checkpoint replaces the starting weights, so any copy of the network will do."""
    last_file: str | None = None
    """The job writes this after training, and is unfinished until it has."""

    @contextmanager
    def held(self, plan: Plan) -> Iterator[RunFolder]:
        advice = "Restore that to resume it." if self.resuming else "Choose another output folder."
        with ExitStack() as stack:
            for run in self._candidates():
                try:
                    objection = partial(self._objection, run, plan)
                    stack.enter_context(files.claimed(run.path, objection, advice))
                    break
                except InputError:
                    if not (self.numbered and run.path.exists()):
                        raise
            if not (run.path / CONFIG).exists() or not (run.state.exists() or run.info().finished):
                run.write_info(plan.info)  # before the config, which makes the folder a run
            if not run.info().finished:
                files.write_tree(run.path / SPLITS, plan.splits.rows)
                run.write_seen(plan.provenance)
                files.write(run.path / CONFIG, as_yaml(plan.config))
            yield run

    def unfinished_runs(self) -> list[tuple[ResolvedConfig, RunInfo]]:
        """Those that this job may go on with."""
        found = []
        for run in takewhile(lambda run: run.path.exists(), self._candidates()):
            with suppress(InputError):
                if not (run.info().finished and (run.path / (self.last_file or INFO)).exists()):
                    found.append((run.config(), run.info()))
        return found

    def _candidates(self) -> Iterator[RunFolder]:
        yield RunFolder(self.path)
        if self.numbered:
            yield from (RunFolder(f"{self.path}-{number}") for number in count(2))

    def _objection(self, run: RunFolder, plan: Plan, contents: set[str]) -> str | None:
        if contents <= {INFO, SEEN, SPLITS} and _has_info(run):  # it was killed as it began
            return None
        if not {CONFIG, INFO} <= contents:
            return files.NOT_EMPTY
        changed = self._differences(run, plan)
        done = self.last_file is None or self.last_file in contents
        if run.info().finished and (changed or (done and not restarted())):
            return "already holds a finished run, which is never overwritten."
        return (
            f"holds an unfinished run that differs in: {', '.join(changed)}." if changed else None
        )

    def _differences(self, run: RunFolder, plan: Plan) -> list[str]:
        """The data may have moved, and the machine may be another, so hashes show what matters."""
        stored, config = run.info(), run.config()
        config = config.but(parts=saved_parts(saved_method(config)))  # with any newer defaults
        saved, wanted = (
            each.model_dump(mode="json", exclude={*Config.about(Role.RESUMABLE)})
            for each in (config, plan.config)
        )
        restored = ("model", "parts' arguments") if self.resuming else ()  # by the checkpoint
        hashes = {key: value for key, value in plan.info.hashes.items() if key not in restored}
        changed = [key for key in wanted if wanted[key] != saved[key]]
        changed += ["teacher"] * (bool(config.teacher) != bool(plan.config.teacher))
        changed = changed or [
            key for key in hashes if hashes[key] != stored.hashes.get(key, hashes[key])
        ]
        renamed = stored.class_names and stored.class_names != plan.info.class_names
        return changed or (["class names"] if renamed else [])


def restarted() -> bool:
    """Whether torchrun or Slurm is running this same command again."""
    counts = (os.environ.get(f"{who}_RESTART_COUNT", "0") for who in ("TORCHELASTIC", "SLURM"))
    return any(count != "0" for count in counts)


def _has_info(run: RunFolder) -> bool:
    with suppress(InputError):
        return bool(run.info())
    return False
