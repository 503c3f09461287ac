"""Work through an agenda in a folder that other machines may be working in too."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from unshaken.distributed import World
from unshaken.errors import DivergedError, InputError, first_line
from unshaken.evaluation.store import VERDICT
from unshaken.progress import Display
from unshaken.runs import RunFolder, files, is_run
from unshaken.runs.folder import read_with_findings
from unshaken.studies.measuring import Reading, take
from unshaken.studies.study_plan import Measurement, StudyPlan, Training
from unshaken.training.api import train_from
from unshaken.training.output_folder import OutputFolder
from unshaken.training.plan import Objects

SECONDS_BETWEEN_TABLES = 30


class StudyRunner:
    """Locks end with the process that holds them, so the work of a dead machine is taken over."""

    def __init__(self, folder: Path, world: World, display: Display) -> None:
        self.runs, self.readings, self._locks = (folder / n for n in ("runs", "readings", ".locks"))
        self.world, self.display = world, display
        self.failures: dict[str, str] = {}
        """By key. They are tried again the next time."""

    def is_trained(self, run: Training) -> bool:
        return is_run(self.runs / run.key) and RunFolder(self.runs / run.key).info().finished

    def reading(self, job: Measurement) -> Reading | None:
        path = self.readings / f"{job.key}.json"
        return read_with_findings(path) if path.exists() else None

    def work_through(self, study_plan: StudyPlan, show_progress: Callable[[], object]) -> None:
        """First whatever nobody else is doing, and then, waiting for each, what is left."""
        shown = time.monotonic()
        for wait in False, True:
            for job in study_plan.measurements:
                runs = [run for run in (job.source, job.run) if run]
                if self.world.on_leader(partial(self.reading, job)) is not None:
                    continue
                if all(self._train(run, wait) for run in runs) and self._measure(job, wait):
                    if self.world.max(time.monotonic() - shown)[0] > SECONDS_BETWEEN_TABLES:
                        show_progress()
                        shown = time.monotonic()
                elif reason := next(
                    (self.failures[r.key] for r in runs if r.key in self.failures), None
                ):
                    self.failures[job.key] = reason

    def _train(self, run: Training, wait: bool) -> bool:
        def train() -> None:
            self.display.say(f"Training {run.key}")
            output, objects = OutputFolder(self.runs / run.key), Objects(verdict_follows=True)
            train_from(run.config, output, objects, self.world, self.display.shown)

        return self._once(run.key, partial(self.is_trained, run), train, wait)

    def _measure(self, job: Measurement, wait: bool) -> bool:
        scratch = self.readings / job.key

        def prepare() -> None:
            if (scratch / "evaluation" / VERDICT).exists():  # finished, but never read
                shutil.rmtree(scratch)
            scratch.mkdir(parents=True, exist_ok=True)

        def keep(reading: Reading) -> None:
            files.write_json(self.readings / f"{job.key}.json", reading)
            shutil.rmtree(scratch)

        def measure() -> None:
            self.world.on_leader(prepare)
            self.world.on_leader(
                partial(keep, take(job, self.runs, scratch, self.world, self.display.shown))
            )

        return self._once(job.key, lambda: self.reading(job) is not None, measure, wait)

    def _once(
        self, key: str, done: Callable[[], bool], work: Callable[[], None], wait: bool
    ) -> bool:
        """Whether the work is done now, by us or by another machine."""
        if key in self.failures:
            return False
        try:
            if self.world.on_leader(done):
                return True
            with self._locked(key, wait) as ours:
                if ours and not self.world.on_leader(done):
                    work()
                return ours
        except Exception as error:  # one cell's fault, of whatever kind, must not end the study
            # But processes can go on together only after a fault that all of them have met.
            if self.world.size > 1 and not isinstance(error, InputError | DivergedError):
                raise
            self.failures[key] = first_line(error) or type(error).__name__
            self.display.say(f"Failed: {key}: {self.failures[key]}")
            return False

    @contextmanager
    def _locked(self, key: str, wait: bool) -> Iterator[bool]:
        def acquire() -> bool:
            self._locks.mkdir(parents=True, exist_ok=True)
            if wait:
                self.display.say(f"Waiting for {key}, which another process has.")
            try:
                stack.enter_context(FileLock(self._locks / key, timeout=-1 if wait else 0))
            except Timeout:
                return False
            return True

        with ExitStack() as stack:
            yield self.world.on_leader(acquire)
