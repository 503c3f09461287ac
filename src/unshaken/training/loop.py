"""The training loop: epochs, validation, and when to save."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.acceleration.accelerator import RECORDERS, Accelerator
from unshaken.config import ResolvedConfig
from unshaken.distributed.world import LostContactError
from unshaken.errors import DivergedError, Interrupted, TrainingError
from unshaken.findings import Finding
from unshaken.methods.clock import Countdown
from unshaken.models import parameter_type
from unshaken.progress import Display, Tick, duration
from unshaken.runs import RunFolder
from unshaken.runtime import reseed
from unshaken.runtime.isolation import seed_for
from unshaken.runtime.memory import advising_on_memory
from unshaken.runtime.signals import Pending, deferring_signals
from unshaken.training.batches import Batch, Batches
from unshaken.training.best_epoch import EpochSelector
from unshaken.training.callbacks import Callback, Epoch, tensorboard
from unshaken.training.checkpoints import Checkpointer, how_to_continue
from unshaken.training.delivering import Delivery
from unshaken.training.plan import Plan
from unshaken.training.trainer import Trainer

EPOCH_LINE = (
    "epoch {epoch:3}  loss {loss:.3f}  validation {val_clean_accuracy:.1%} clean, "
    "at most {val_robust_accuracy:.1%} robust  {time}"
)


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    model: nn.Module
    """The best epoch's weights, averaged if the method averages, in eval mode."""
    history: list[dict[str, float]]
    """One dict per epoch, the same as a row of metrics.csv."""
    config: ResolvedConfig
    """Every setting, with the defaults that were chosen."""
    best_epoch: int
    """The epoch, from 1, whose weights `model` has."""
    findings: list[Finding]
    """What went wrong in training, if anything."""
    folder: Path | None
    """Where the run was written, if anywhere."""
    acceleration: tuple[str, ...] = ()
    """Which of "folding", "compilation" and "graphs" this call's steps still used at its end."""
    parts: dict[str, Any] = field(default_factory=dict)
    """Your own parts by their names, as this call left them after its last step."""


class Loop:
    """Runs a plan's epochs. After each, it validates, saves and calls back."""

    def __init__(
        self, plan: Plan, display: Display, start: float, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.plan, self.world, self.display, self.callbacks = plan, plan.world, display, callbacks
        dtype, batches = parameter_type(plan.model), self._batches_at(0)
        self.batches = Batches(
            plan.training,
            plan.runtime,
            dtype,
            plan.config.augment,
            plan.splits.extra,
            plan.info.classes,
        )
        self._copy_from_leader([t for t in plan.model.state_dict().values() if torch.is_tensor(t)])
        self.trainer = Trainer(
            plan.model,
            plan.method,
            eps=plan.threat.eps,
            norm=plan.threat.norm,
            threats=plan.config.threats,
            batches=batches,
            images=plan.index_size,
            teacher=plan.teacher,
            runtime=plan.runtime,
            world=self.world,
            clock=Countdown(batches, self.world) if plan.config.minutes else None,
            say=display.say,
        )
        self._copy_from_leader(self.trainer.part_parameters)
        self.selector, self.delivery = EpochSelector(plan, self.trainer.context), Delivery(plan)
        self.checkpoints: Checkpointer | None = None
        self._start = self._saved_at = start  # by time.monotonic, as if the run had never paused
        self._epoch_start = 0.0
        """The share of the run that was done when this epoch began, which decides its phase."""
        self._acceleration: tuple[str, ...] = ()
        self._pending = Pending()
        self._charts: Callable[[dict[str, float]], None] = lambda _: None

    def run(self, folder: RunFolder | None) -> Run:
        if folder:
            self.checkpoints = Checkpointer(folder, self.trainer, self.selector, self.delivery)
        clock = self.trainer.clock
        largest = self.plan.runtime.micro_batch_size or self.plan.local_batch_size
        advice = (
            f"Set micro_batch_size to {max(2, largest // 2)} or less, which keeps the batch size."
        )
        try:
            with advising_on_memory(advice), ExitStack() as stack:
                self._pending = stack.enter_context(deferring_signals(folder is not None))
                stack.push(self._write_what_is_kept)
                self._begin(stack)
                advance = stack.enter_context(self.display.task("Training", clock.progress))
                while not clock.finished and not self.selector.stopped_early:
                    self._train_epoch(advance)
                    self._close_epoch()
                if self.checkpoints:
                    self.checkpoints.finish()
                self._stop_if_signalled()
        except (TrainingError, OSError) as error:
            raise self._with_what_was_kept(error) from error.__cause__
        return self._result()

    @property
    def _seconds(self) -> float:
        return round(time.monotonic() - self._start, 3)

    @property
    def _path(self) -> Path | None:
        return self.checkpoints.folder.path if self.checkpoints else None

    @torch.no_grad()
    def _copy_from_leader(self, tensors: list[Tensor]) -> None:
        """The user's own code may have initialised each process's copy differently."""
        if self.world.size > 1:
            values = self.world.on_leader(lambda: [tensor.detach().cpu() for tensor in tensors])
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)

    def _begin(self, stack: ExitStack) -> None:
        clock, done = self.trainer.clock, 0.0
        if self.checkpoints and (saved := self.checkpoints.restore()):
            done, self._epoch_start = saved["progress"], saved["epoch_began"]
            self._start -= saved["seconds"]
            if clock.step:
                self.display.say(f"Continuing from step {clock.batch} of epoch {clock.epoch + 1}.")
        else:
            self._save(epoch_is_new=False)  # so that resuming never needs the starting weights
        if self._path and self.plan.config.tensorboard and self.world.is_leader:
            self._charts = stack.enter_context(tensorboard(self._path, self.trainer.history))
        self._accelerate(stack)
        if isinstance(clock, Countdown):
            end = self._start + 60 * (self.plan.config.minutes or 0)
            clock.run_until(end - self.selector.validator.seconds(self.trainer.context), done)

    def _accelerate(self, stack: ExitStack) -> None:
        config, runtime, clock = self.plan.config, self.plan.runtime, self.trainer.clock
        wanted = config.accelerate != "never" and runtime.device.type in ("cpu", *RECORDERS)
        if not wanted or runtime.micro_batch_size or clock.finished:
            return
        batch = next(self._batches_of_epoch())
        seconds = config.minutes and 60 * config.minutes - self._seconds
        accelerator = Accelerator(self.trainer, self.display)
        accelerator.prepare(batch, config.accelerate == "compile", seconds)
        stack.callback(accelerator.release)
        stack.callback(lambda: setattr(self, "_acceleration", accelerator.in_use))
        self.world.all_gather(None)  # wait here, without a time limit, until all have compiled

    def _batches_at(self, position: float) -> int:
        return len(self.plan.order.batch_sizes(self.plan.phase(position).batch_size or 1))

    def _batches_of_epoch(self, skip: int = 0) -> Iterator[Batch]:
        plan, phase = self.plan, self.plan.phase(self._epoch_start)
        order = plan.order.of_epoch(plan.config.seed, self.trainer.clock.epoch)
        sizes, wide = (
            plan.order.batch_sizes(phase.batch_size or 1),
            self.trainer.context.wide_augmentation,
        )
        return self.batches.shuffled(order, sizes, phase, self.world, skip, wide)

    def _train_epoch(self, advance: Tick) -> None:
        trainer, clock, seed = self.trainer, self.trainer.clock, self.plan.config.seed
        device, rank = self.plan.runtime.device, self.world.rank
        if clock.batch == 0:
            self._epoch_start = clock.progress
            clock.rebatch(self._batches_at(clock.progress))
            reseed(seed_for(seed, "epoch", clock.epoch), device)
            trainer.begin_epoch()
        for batch in self._batches_of_epoch(skip=clock.batch):
            reseed(seed_for(seed, clock.step, rank), device)
            trainer.step(*batch)
            advance(clock.progress)
            if clock.finished or clock.batch == 0:
                return
            if self.checkpoints:
                self._save_if_due()

    def _close_epoch(self) -> None:
        if (row := self.selector.validate()) is None:
            return
        row["seconds"] = self._seconds
        # A callback may read the folder, and a CPU has no core to spare for writing.
        self._save(True, at_once=bool(self.callbacks) or self.plan.runtime.device.type == "cpu")
        self.display.say(EPOCH_LINE.format_map(row | {"time": duration(row["seconds"])}))
        self.world.on_leader(lambda: self._announce(row))
        self._stop_if_signalled()

    def _announce(self, row: dict[str, float]) -> None:
        self._charts(row)
        for callback in self.callbacks:
            weights = self.trainer.context.delivered.module.state_dict()
            found = self.selector.info(finished=False).found
            latest = self.delivery.model(weights, self.selector.temperatures[False], found)
            callback(Epoch(dict(row), latest, self._path))

    def _save(self, epoch_is_new: bool, at_once: bool = True) -> None:
        if self.checkpoints:
            position = {"progress": self.trainer.clock.progress, "epoch_began": self._epoch_start}
            self.checkpoints.save(position | {"seconds": self._seconds}, epoch_is_new, at_once)
            self._saved_at = time.monotonic()

    def _write_what_is_kept(self, _: object, error: BaseException | None, __: object) -> None:
        if self.checkpoints and self._device_is_stuck(error):
            self.checkpoints.writer.wait()
        elif self.checkpoints:
            self.checkpoints.writer.flush()

    def _device_is_stuck(self, error: BaseException | None) -> bool:
        """Once a process is lost, any work on a GPU queues behind a reduction that never ends."""
        return isinstance(error, LostContactError) and self.plan.runtime.device.type != "cpu"

    def _save_if_due(self) -> None:
        """Save within an epoch if that is due, or stop at a signal. All processes decide alike."""
        overdue = time.monotonic() - self._saved_at > 60 * self.plan.config.checkpoint_minutes
        signal, due = self.world.max(self._pending.signal, overdue)
        if signal or due:
            self._save(epoch_is_new=False)
        if signal:
            raise self._interruption(signal)

    def _stop_if_signalled(self) -> None:
        """Stop if a signal has come. The run must just have been saved."""
        (signal,) = self.world.max(self._pending.signal)
        if signal:
            raise self._interruption(signal)

    def _interruption(self, signal: float) -> Interrupted:
        return Interrupted(f"Stopped, and saved. {self._how_to_continue()}", int(signal))

    def _how_to_continue(self) -> str:
        assert self._path is not None
        return how_to_continue(self._path, self.plan.config, self.world)

    def _result(self, finished: bool = True) -> Run:
        plan, best, found = self.plan, self.selector.best[False], self.selector.info(finished).found
        model = self.delivery.model(best.weights or {}, best.temperature, found).to(plan.home)
        history, parts = self.trainer.history, dict(plan.method.user_code())
        return Run(
            model, history, plan.config, best.epoch, found, self._path, self._acceleration, parts
        )

    def _with_what_was_kept(self, error: Exception) -> TrainingError:
        epochs = len(self.trainer.history)
        run = self._result(finished=False) if epochs and not self._device_is_stuck(error) else None
        if self._path and not isinstance(error, DivergedError):
            kind = LostContactError if isinstance(error, LostContactError) else TrainingError
            return kind(f"{error} The last checkpoint is intact. {self._how_to_continue()}", run)
        where = self._path or "this error's `run`"
        kept = f"The run up to epoch {epochs} is kept in {where}." if run else ""
        kind = DivergedError if isinstance(error, DivergedError) else TrainingError
        return kind(f"{error} {kept if epochs else 'No epoch had finished.'}".strip(), run)
