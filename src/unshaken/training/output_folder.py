"""Decide whether a run may write to a folder: a new one, or one that holds its own beginning."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from unshaken.errors import InputError
from unshaken.methods.method import Method
from unshaken.runs import Config, RunFolder, files
from unshaken.runs.folder import CONFIG, INFO, SEEN, SPLITS
from unshaken.training.defaults import saved_parts
from unshaken.training.plan import Plan

# The data may have moved, and the machine may be another. Hashes show what matters.
FREE_TO_CHANGE = {
    *("format", "data", "device", "precision", "accelerate"),
    *("micro_batch_size", "checkpoint_minutes", "tensorboard"),
}


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    numbered: bool = False
    """If `path` is taken by another run, try PATH-2, PATH-3 and so on."""
    resuming: bool = False
    """The checkpoint replaces the starting weights, so any copy of the network will do."""
    last_file: str | None = None
    """The job writes this after training, and is unfinished until it has."""

    @contextmanager
    def held(self, plan: Plan) -> Iterator[RunFolder]:
        with ExitStack() as stack:
            for number in count(1):
                run = RunFolder(f"{self.path}-{number}" if number > 1 else self.path)
                try:
                    self._check(run, plan)  # first, so that a refusal leaves not even a lock behind
                    stack.enter_context(files.claimed(run.path))
                    self._check(run, plan)
                    break
                except InputError:
                    stack.close()
                    if not (self.numbered and run.path.exists()):
                        raise
            if not (run.path / CONFIG).exists() or not (run.state.exists() or run.info().finished):
                run.write_info(plan.info)  # before the config, which makes the folder a run
            if not run.info().finished:
                files.write_tree(run.path / SPLITS, plan.splits.rows)
                run.write_seen(plan.provenance)
                files.write(run.path / CONFIG, plan.config.as_yaml())
            yield run

    def _check(self, run: RunFolder, plan: Plan) -> None:
        def refuse(reason: str) -> InputError:
            advice = (
                "Restore that to resume it." if self.resuming else "Choose another output folder."
            )
            return InputError(f"{run.path} {reason} {advice}")

        contents = files.contents(run.path)
        if not contents or (contents <= {INFO, SEEN, SPLITS} and _has_info(run)):
            return
        if not {CONFIG, INFO} <= contents:
            raise refuse("already exists and is not empty.")
        changed = self._differences(run, plan)
        done = self.last_file is None or self.last_file in contents
        if run.info().finished and (changed or (done and not restarted())):
            raise refuse("already holds a finished run, which is never overwritten.")
        if changed:
            raise refuse(f"holds an unfinished run that differs in: {', '.join(changed)}.")

    def _differences(self, run: RunFolder, plan: Plan) -> list[str]:
        saved, wanted = (
            config.model_dump(mode="json", exclude=FREE_TO_CHANGE)
            for config in (_up_to_date(run.config()), plan.config)
        )
        stored = run.info()
        hashes = {k: v for k, v in plan.info.hashes.items() if not (self.resuming and k == "model")}
        changed = [key for key in wanted if wanted[key] != saved[key]]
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


def _up_to_date(config: Config) -> Config:
    """With the defaults of any settings of a method that are newer than the config."""
    method = Method(**config.parts, lr=1, epochs=1, batch_size=1)
    return config.but(parts=saved_parts(method))
