"""The training loop: epochs, validation, and checkpoints."""

import time
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from unshaken.data.augment import AUGMENTATIONS
from unshaken.errors import InputError, TrainingError
from unshaken.models import parameter_type
from unshaken.progress import Display, Tick, duration
from unshaken.runs import Config, Facts, RunFolder, files
from unshaken.runtime import Network, Runtime, duplicate, isolated, random_state, set_random_state
from unshaken.training.batches import Batches
from unshaken.training.clock import Countdown
from unshaken.training.findings import training_findings
from unshaken.training.parts import Selection
from unshaken.training.plan import Plan
from unshaken.training.trainer import Trainer
from unshaken.training.validation import Best, Score, validate

EARLY_STOP_PROBE = Selection(attack="pgd", steps=5)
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
    findings: list[str]
    """What went wrong in training, if anything."""
    folder: Path | None


class Loop:
    def __init__(
        self, plan: Plan, folder: RunFolder | None, display: Display, start: float
    ) -> None:
        self.plan, self.folder, self.display = plan, folder, display
        self.start = start  # of the call, by time.monotonic
        method, dtype = plan.method, parameter_type(plan.model)
        self.batches = Batches(plan.training, method.batch_size, plan.runtime, dtype)
        self.held_out = Batches(plan.validation, 2 * method.batch_size, plan.runtime, dtype)
        self.trainer = Trainer(
            plan.model,
            method,
            eps=plan.threat.eps,
            norm=plan.threat.norm,
            batches=len(self.batches),
            images=len(plan.training),
            runtime=plan.runtime,
        )
        if plan.config.minutes:
            self.trainer.clock = Countdown(len(self.batches))
        # By whether they are the live weights beside an average. The first is delivered.
        self.networks = {False: self.trainer.delivered}
        if method.averaging:
            self.networks[True] = self.trainer.network
        self.best = {live: Best() for live in self.networks}
        self.history: list[dict[str, float]] = []
        self.stopped_early = False
        self._written: dict[bool, int] = {}

    def run(self) -> Run:
        progress = self._restore() if self.folder and self.folder.state.exists() else 0.0
        clock = self.trainer.clock
        if isinstance(clock, Countdown):
            clock.run_until(self._deadline(), progress)
        try:
            with self.display.task("Training", clock.progress) as advance:
                while not clock.finished and not self.stopped_early:
                    self._train_epoch(advance)
                    self._close_epoch()
        except TrainingError as error:
            raise self._with_what_was_kept(error) from None
        if self.folder:
            self.folder.write_facts(self._facts(finished=True))
            self.folder.state.unlink(missing_ok=True)
        return self._result()

    def _train_epoch(self, advance: Tick) -> None:
        clock = self.trainer.clock
        for batch in self.batches.shuffled(AUGMENTATIONS[str(self.plan.config.augment)]):
            self.trainer.step(*batch)
            advance(clock.progress)
            if clock.finished:
                return

    def _close_epoch(self) -> None:
        figures, selection = self.trainer.history[-1], self.plan.method.selection
        epoch = int(figures["epoch"])
        row: dict[str, float] = {"epoch": epoch}
        if selection.stop_on_drop is not None:
            row["probe_robust_accuracy"] = probe = self._probe()
            before = self.history[-1]["probe_robust_accuracy"] if self.history else 0
            if before - probe > selection.stop_on_drop:
                self.stopped_early = True  # the previous epoch stays the last one
                return
        for live, network in self.networks.items():
            score = self._validate(network, self.held_out, selection)
            self.best[live].consider(epoch, score, network, selection)
            prefix = "live_val" if live else "val"
            row |= {
                f"{prefix}_clean_accuracy": score.clean,
                f"{prefix}_robust_accuracy": score.robust,
            }
        row |= figures | {"seconds": round(time.monotonic() - self.start, 3)}
        self.history.append(row)
        if self.folder:
            self._save(self.folder)
        self.display.say(EPOCH_LINE.format(**row, time=duration(row["seconds"])))

    def _validate(self, network: Network, batches: Batches, selection: Selection) -> Score:
        # The same noise every epoch, so that a change in the score comes from the weights.
        with isolated(self.plan.config.seed, self.plan.runtime.device):
            return validate(network, batches, self.plan.threat, selection)

    def _probe(self) -> float:
        size, runtime = self.plan.method.batch_size, self.plan.runtime
        batch = Batches(self.plan.training.first(size), size, runtime, self.batches.dtype)
        return self._validate(self.trainer.network, batch, EARLY_STOP_PROBE).robust

    def _deadline(self) -> float:
        """When steps must end, to leave time for the last validation."""
        before = time.monotonic()
        size, runtime = self.held_out.sizes[0], self.plan.runtime
        batch = Batches(self.plan.validation.first(size), size, runtime, self.batches.dtype)
        self._validate(self.trainer.network, batch, self.plan.method.selection)
        reserve = (time.monotonic() - before) * len(self.held_out) * len(self.networks)
        return self.start + 60 * (self.plan.config.minutes or 0) - reserve

    def _save(self, folder: RunFolder) -> None:
        """The state goes last: until it is whole, a resumed run repeats this epoch."""
        for live, network in self.networks.items():
            files.write_tensors(folder.weights("last", live), network.module.state_dict())
            best = self.best[live]
            if best.weights and self._written.get(live) != best.epoch:
                files.write_tensors(folder.weights("best", live), best.weights)
                self._written[live] = best.epoch
        folder.write_history(self.history)
        folder.write_facts(self._facts(finished=False))
        state = {
            "trainer": self.trainer.state_dict(),
            "best": [vars(best) for best in self.best.values()],
            "history": self.history,
            "progress": self.trainer.clock.progress,
            "random": random_state(self.plan.runtime.device),
        }
        files.write_tree(folder.state, state)

    def _restore(self) -> float:
        assert self.folder is not None
        state = files.read_tree(self.folder.state)
        try:
            self.trainer.load_state_dict(state["trainer"])
        except RuntimeError:
            raise InputError(
                f"The weights in {self.folder.path} do not fit this model. Pass the run's network."
            ) from None
        self.best = {
            live: Best(**kept) for live, kept in zip(self.best, state["best"], strict=True)
        }
        self.history = state["history"]
        self.start -= self.history[-1]["seconds"]
        set_random_state(state["random"], self.plan.runtime.device)
        self.display.say(f"Continuing after epoch {len(self.history)}.")
        return state["progress"]

    def _facts(self, finished: bool) -> Facts:
        best = self.best[False]
        findings = training_findings(self.plan, self.history, best, self.stopped_early)
        return self.plan.facts.but(best_epoch=best.epoch, findings=findings, finished=finished)

    def _result(self) -> Run:
        best = self.best[False]
        model = Runtime(self.plan.runtime.device).arrange(duplicate(self.plan.model))
        model.load_state_dict(best.weights or {})
        findings = list(self._facts(finished=True).findings)
        path = self.folder.path if self.folder else None
        return Run(model.eval(), self.history, self.plan.config, best.epoch, findings, path)

    def _with_what_was_kept(self, error: TrainingError) -> TrainingError:
        if not self.history:
            return TrainingError(f"{error} No epoch had finished.")
        where = self.folder.path if self.folder else "this error's `run`"
        kept = f"The run up to epoch {len(self.history)} is kept in {where}."
        return TrainingError(f"{error} {kept}", self._result())
