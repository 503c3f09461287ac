"""Run a study's jobs in a folder that other machines may be working in too."""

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
from unshaken.studies.measuring import MeasurementResult, run_measurement
from unshaken.studies.study_plan import MeasurementJob, StudyPlan, TrainingJob
from unshaken.training.api import train_from
from unshaken.training.output_folder import OutputFolder
from unshaken.training.plan import Objects
from unshaken.user_code import forget_modules

SECONDS_BETWEEN_TABLES = 30


class StudyRunner:
    """Runs each job under a file lock, which ends with its process so that others can take over."""

    def __init__(self, folder: Path, world: World, display: Display) -> None:
        self.runs, self.results, self._locks = (folder / n for n in ("runs", "readings", ".locks"))
        self.world, self.display = world, display
        self.failures: dict[str, str] = {}
        """Error messages by job key. The next call tries these jobs again."""

    def is_trained(self, run: TrainingJob) -> bool:
        return is_run(folder := run.folder(self.runs)) and RunFolder(folder).info().finished

    def result(self, job: MeasurementJob) -> MeasurementResult | None:
        path = self.results / f"{job.key}.json"
        return read_with_findings(path) if path.exists() else None

    def run(self, study_plan: StudyPlan, show_progress: Callable[[], object]) -> None:
        """Run the jobs that no other process holds, and then wait for each of the rest."""
        shown = time.monotonic()
        for wait in False, True:
            for job in study_plan.measurements:
                runs = [run for run in (job.source, job.run) if run]
                if self.world.on_leader(partial(self.result, job)) is not None:
                    continue
                if all(self._train(run, wait) for run in runs) and self._measure(job, wait):
                    if self.world.max(time.monotonic() - shown)[0] > SECONDS_BETWEEN_TABLES:
                        show_progress()
                        shown = time.monotonic()
                elif reason := next(
                    (self.failures[r.key] for r in runs if r.key in self.failures), None
                ):
                    self.failures[job.key] = reason

    def _train(self, run: TrainingJob, wait: bool) -> bool:
        def train() -> None:
            self.display.say(f"Training {run.key}")
            output, objects = OutputFolder(self.runs / run.key), Objects(verdict_follows=True)
            train_from(run.config, output, objects, self.world, self.display.shown)

        return self._once(run.key, partial(self.is_trained, run), train, wait)

    def _measure(self, job: MeasurementJob, wait: bool) -> bool:
        scratch = self.results / job.key

        def prepare() -> None:
            if (scratch / "evaluation" / VERDICT).exists():  # finished, but never read
                shutil.rmtree(scratch)
            scratch.mkdir(parents=True, exist_ok=True)

        def keep(result: MeasurementResult) -> None:
            files.write_json(self.results / f"{job.key}.json", result)
            shutil.rmtree(scratch)

        def measure() -> None:
            self.world.on_leader(prepare)
            result = run_measurement(job, self.runs, scratch, self.world, self.display.shown)
            self.world.on_leader(partial(keep, result))

        return self._once(job.key, lambda: self.result(job) is not None, measure, wait)

    def _once(
        self, key: str, done: Callable[[], bool], work: Callable[[], None], wait: bool
    ) -> bool:
        """Do the work unless it is done or locked, and return whether it is now done."""
        if key in self.failures:
            return False
        try:
            if self.world.on_leader(done):
                return True
            with self._locked(key, wait) as ours:
                if ours and not self.world.on_leader(done):
                    forget_modules()  # two rows may have different modules of the same name
                    work()
                return ours
        except Exception as error:  # an error of any kind in one cell must not end the study
            # Several processes stay in step only after an error that all of them raised.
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
