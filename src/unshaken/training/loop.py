"""The training loop: epochs, validation, and when to save."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from unshaken.acceleration import accelerator as acceleration
from unshaken.distributed.world import LostContactError
from unshaken.errors import DivergedError, Interrupted, TrainingError
from unshaken.findings import Finding
from unshaken.methods.clock import Countdown
from unshaken.models import parameter_type
from unshaken.progress import Display, Tick, duration
from unshaken.runs import Config, RunFolder, files
from unshaken.runtime import reseed
from unshaken.runtime.isolation import seed_for
from unshaken.runtime.memory import advising_on_memory
from unshaken.runtime.signals import Pending, deferring_signals
from unshaken.training.batches import Batches, batch_sizes
from unshaken.training.callbacks import Callback, Epoch, tensorboard
from unshaken.training.checkpoints import Checkpointer, how_to_continue
from unshaken.training.plan import Plan
from unshaken.training.trainer import Trainer
from unshaken.training.validation import Validator

OVERFITTING_LINE = (
    "Overfitting after epoch {}: the learning rate stays up, and weights are averaged."
)
EPOCH_LINE = (
    "epoch {epoch:3}  loss {loss:.3f}  validation {val_clean_accuracy:.1%} clean, "
    "at most {val_robust_accuracy:.1%} robust  {time}"
)


@dataclass(frozen=True)
class Run:
    model: nn.Module
    """The best epoch's weights, averaged if the method averages, in eval mode."""
    history: list[dict[str, float]]
    """One dict per epoch, the same as a row of metrics.csv."""
    config: Config
    best_epoch: int
    findings: list[Finding]
    """What went wrong in training, if anything."""
    folder: Path | None
    acceleration: tuple[str, ...] = ()
    """Which of "folding", "compilation" and "graphs" this call's steps still used at its end."""


class Loop:
    def __init__(
        self, plan: Plan, display: Display, start: float, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.plan, self.world, self.display, self.callbacks = plan, plan.world, display, callbacks
        runtime, dtype = plan.runtime, parameter_type(plan.model)
        if self.world.size > 1:  # the user's own code may have initialised each copy differently
            plan.model.load_state_dict(
                self.world.on_leader(lambda: files.snapshot(plan.model.state_dict()))
            )
        self.batches = Batches(plan.training, runtime, dtype, str(plan.config.augment))
        self.trainer = Trainer(
            plan.model,
            plan.method,
            eps=plan.threat.eps,
            norm=plan.threat.norm,
            batches=self._batches_at(0),
            images=plan.index_size,
            runtime=runtime,
            world=self.world,
        )
        if plan.config.minutes:
            self.trainer.clock = Countdown(self._batches_at(0), self.world)
        self.validator = Validator(plan, self.trainer.network)
        self.record = Checkpointer(plan, self.trainer, start)
        self.folder: RunFolder | None = None
        self._acceleration: tuple[str, ...] = ()
        self._pending, self._saved_at = Pending(), start
        self._charts: Callable[[dict[str, float]], None] = lambda _: None

    def run(self, folder: RunFolder | None) -> Run:
        self.folder, clock = folder, self.trainer.clock
        largest = self.plan.runtime.micro_batch_size or self.plan.local_batch_size
        advice = (
            f"Set micro_batch_size to {max(2, largest // 2)} or less, which keeps the batch size."
        )
        try:
            with advising_on_memory(advice), ExitStack() as stack:
                self._pending = stack.enter_context(deferring_signals(folder is not None))
                self._begin(stack)
                advance = stack.enter_context(self.display.task("Training", clock.progress))
                while not clock.finished and not self.record.stopped_early:
                    self._train_epoch(advance)
                    self._close_epoch()
                if folder:
                    self.record.finish(folder)
                self._heed_signals()
        except (TrainingError, OSError) as error:
            raise self._with_what_was_kept(error) from error.__cause__
        return self._result()

    def _begin(self, stack: ExitStack) -> None:
        clock, folder = self.trainer.clock, self.folder
        done = self.record.restore(folder) if folder else None
        if done is None:
            self._save(epoch_is_new=False)  # so that resuming never needs the starting weights
        elif clock.step:
            self.display.say(f"Continuing from step {clock.batch} of epoch {clock.epoch + 1}.")
        if folder and self.plan.config.tensorboard and self.world.is_leader:
            self._charts = stack.enter_context(tensorboard(folder.path, self.record.history))
        self._accelerate(stack)
        if isinstance(clock, Countdown):
            end = self.record.start + 60 * (self.plan.config.minutes or 0)
            clock.run_until(end - self.validator.seconds(self.trainer.network), done or 0.0)

    def _accelerate(self, stack: ExitStack) -> None:
        config, runtime, clock = self.plan.config, self.plan.runtime, self.trainer.clock
        wanted = config.accelerate != "never" and runtime.device.type in acceleration.RECORDERS
        if wanted and not runtime.micro_batch_size and not clock.finished:
            phase = self.plan.phase(self.record.epoch_began)
            batch = next(self.batches.shuffled(config.seed, phase, self.world))
            seconds = config.minutes and 60 * config.minutes - self.record.seconds
            accelerator = acceleration.Accelerator(self.trainer, self.display)
            accelerator.prepare(batch, config.accelerate == "compile", seconds)
            stack.callback(self._release, accelerator)
            self.world.all_gather(None)  # some may compile for longer than a step may wait

    def _release(self, accelerator: acceleration.Accelerator) -> None:
        """Which frees its graphs."""
        self._acceleration, self.trainer.accelerator = accelerator.in_use, None

    def _batches_at(self, position: float) -> int:
        size = self.plan.phase(position).batch_size or 1
        return len(batch_sizes(len(self.plan.training), size))

    def _train_epoch(self, advance: Tick) -> None:
        clock, seed, record = self.trainer.clock, self.plan.config.seed, self.record
        if clock.batch == 0:
            record.epoch_began = clock.progress
            clock.rebatch(self._batches_at(clock.progress))
            self._guard_against_overfitting()
        overfitting = self.trainer.overfitting is not None
        order, phase = seed_for(seed, "order", clock.epoch), self.plan.phase(record.epoch_began)
        for batch in self.batches.shuffled(order, phase, self.world, clock.batch, overfitting):
            reseed(seed_for(seed, clock.step, self.world.rank), self.plan.runtime.device)
            self.trainer.step(*batch)
            advance(clock.progress)
            if clock.finished or clock.batch == 0:
                return
            if self.folder:
                self._pause_if_due()

    def _guard_against_overfitting(self) -> None:
        self.trainer.guard_against_overfitting(self.record.history)
        if (onset := self.trainer.overfitting) and onset.epochs_done == self.trainer.clock.epoch:
            self.display.say(OVERFITTING_LINE.format(onset.epochs_done))

    def _close_epoch(self) -> None:
        record, figures = self.record, self.trainer.history[-1]
        selection = self.plan.method.selection
        if self.trainer.overfitting:  # a later epoch is no longer likely to be the better one
            selection = selection.but(leeway=0)
        epoch = int(figures["epoch"])
        row: dict[str, float] = {"epoch": epoch}
        if selection.stop_on_drop is not None:
            probe = self.world.on_leader(lambda: self.validator.probe(self.trainer.network))
            row["probe_robust_accuracy"] = probe
            before = record.history[-1]["probe_robust_accuracy"] if record.history else 0
            if before - probe > selection.stop_on_drop:
                record.stopped_early = True  # the previous epoch stays the last one
                return
        for live, network in record.networks.items():
            if live and not self.plan.method.averaging:  # the guard's average alone is validated
                record.best[live].accompany(record.best[False], epoch, network)
                record.temperatures[live] = record.temperatures[False]
                continue
            score = self.validator(network)
            record.best[live].consider(epoch, score, network, selection)
            record.temperatures[live] = score.temperature
            prefix = "live_val" if live else "val"
            row[f"{prefix}_clean_accuracy"] = score.clean
            row[f"{prefix}_robust_accuracy"] = score.robust
        if self.plan.method.calibrates:
            row["temperature"] = record.temperatures[False]
        record.add(row := row | figures | {"seconds": record.seconds})
        self._save(epoch_is_new=True)
        self.display.say(EPOCH_LINE.format(**row, time=duration(row["seconds"])))
        self.world.on_leader(lambda: self._announce(row))
        self._heed_signals()

    def _announce(self, row: dict[str, float]) -> None:
        self._charts(row)
        for callback in self.callbacks:
            weights, record = self.trainer.delivered.module.state_dict(), self.record
            found = record.info(finished=False).found
            latest = record.delivery.model(weights, record.temperatures[False], found)
            callback(Epoch(dict(row), latest, self.folder.path if self.folder else None))

    def _save(self, epoch_is_new: bool) -> None:
        if self.folder:
            self.record.save(self.folder, epoch_is_new)
            self._saved_at = time.monotonic()

    def _pause_if_due(self) -> None:
        """Within an epoch. All processes must decide alike."""
        overdue = time.monotonic() - self._saved_at > 60 * self.plan.config.checkpoint_minutes
        signal, due = self.world.max(self._pending.signal, overdue)
        if signal or due:
            self._save(epoch_is_new=False)
        if signal:
            raise self._interruption(signal)

    def _heed_signals(self) -> None:
        """Just after a save."""
        (signal,) = self.world.max(self._pending.signal)
        if signal:
            raise self._interruption(signal)

    def _interruption(self, signal: float) -> Interrupted:
        return Interrupted(f"Stopped, and saved. {self._way_on()}", int(signal))

    def _way_on(self) -> str:
        assert self.folder is not None
        return how_to_continue(self.folder.path, self.plan.config, self.world)

    def _result(self, finished: bool = True) -> Run:
        best, findings = self.record.best[False], self.record.info(finished).found
        model = self.record.delivery.model(best.weights or {}, best.temperature, findings)
        model = model.to(self.plan.home)
        path = self.folder.path if self.folder else None
        history, config = self.record.history, self.plan.config
        return Run(model, history, config, best.epoch, findings, path, self._acceleration)

    def _with_what_was_kept(self, error: Exception) -> TrainingError:
        epochs = len(self.record.history)
        run = self._result(finished=False) if epochs else None
        if self.folder and not isinstance(error, DivergedError):
            kind = LostContactError if isinstance(error, LostContactError) else TrainingError
            return kind(f"{error} The last checkpoint is intact. {self._way_on()}", run)
        where = self.folder.path if self.folder else "this error's `run`"
        kept = f"The run up to epoch {epochs} is kept in {where}."
        kind = DivergedError if isinstance(error, DivergedError) else TrainingError
        return kind(f"{error} {kept if epochs else 'No epoch had finished.'}", run)
