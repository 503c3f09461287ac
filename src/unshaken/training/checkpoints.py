"""What a run has achieved so far, and how that is saved and read back."""

import shlex
import time
from pathlib import Path
from typing import Any

import torch

from unshaken import migrations, models
from unshaken.distributed import World
from unshaken.errors import InputError
from unshaken.findings import to_stored
from unshaken.methods.parts.guard import History
from unshaken.models.signature import Signature, computes_alike, signature
from unshaken.runs import Config, RunFolder, RunInfo, files
from unshaken.runs.config import FROM_PYTHON
from unshaken.runs.history import JOURNAL, HistoryWriter, read_journal
from unshaken.runtime import Network
from unshaken.training.delivering import Delivery
from unshaken.training.findings import shows_collapse, training_findings
from unshaken.training.plan import Plan
from unshaken.training.trainer import Trainer
from unshaken.training.validation import Best


class Checkpointer:
    """Randomness needs no saving: each step's and each epoch's follows from the run's seed."""

    def __init__(self, plan: Plan, trainer: Trainer, start: float) -> None:
        self.plan, self.trainer = plan, trainer
        self.start = start  # of the run, by time.monotonic, as if it had never paused
        self.best = {False: Best(), True: Best()}
        self.history: list[dict[str, float]] = []
        self.stopped_early = False
        self.epoch_began = 0.0
        """The share of the run that was done when this epoch began, which decides its phase."""
        self.collapse: int | None = None
        """The first epoch from the best on that lost its robustness."""
        self.temperatures = {False: 1.0, True: 1.0}
        """Of the latest weights."""
        self.delivery = Delivery(plan)
        self._written: dict[bool, int] = {}
        self._history_writer: HistoryWriter | None = None

    @property
    def networks(self) -> dict[bool, Network]:
        """By whether they are the live weights beside an average. The first is delivered."""
        delivered, live = self.trainer.delivered, self.trainer.network
        return {False: delivered} | ({} if delivered is live else {True: live})

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.start, 3)

    def info(self, finished: bool) -> RunInfo:
        best = self.best[False]
        epochs = len(self.history)
        found = training_findings(self.plan, epochs, best, self.collapse, self.stopped_early)
        return self.plan.info.but(best_epoch=best.epoch, finished=finished, **to_stored(found))

    def add(self, row: dict[str, float]) -> None:
        self.history.append(row)
        if self.best[False].epoch == row["epoch"]:
            self.collapse = None
        self._look_for_collapse([row])

    def _look_for_collapse(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            best_row = self.history[self.best[False].epoch - 1]
            if not self.collapse and shows_collapse(row, best_row, self.plan):
                self.collapse = int(row["epoch"])

    def save(self, folder: RunFolder, epoch_is_new: bool) -> None:
        """The state goes last: until it is whole, a resumed run repeats the work since the last."""
        state = {
            "trainer": _state_of(self.trainer),
            "best": [vars(best) for best in self.best.values()],
            "epochs_done": len(self.history),
            "signature": self._signature(),
            "progress": self.trainer.clock.progress,
            "epoch_began": self.epoch_began,
            "seconds": self.seconds,
        }

        def write() -> None:
            self._history_writer = self._history_writer or HistoryWriter(folder.path)
            if self.history:
                self._history_writer.write(self.history)
            if epoch_is_new:
                self._publish(folder)
            files.write_tree(folder.state, state)

        self.plan.world.on_leader(write)

    def restore(self, folder: RunFolder) -> float | None:
        """The share of the run that is done, or None if there is no checkpoint."""
        path = folder.state
        if not (
            state := self.plan.world.on_leader(lambda: path.exists() and files.read_tree(path))
        ):
            return None
        state = migrations.checkpoint(state, self.plan.training.indices, self.plan.index_size)
        self.history = state.get("history") or self.plan.world.on_leader(
            lambda: read_journal(folder.path, state["epochs_done"])
        )
        try:
            _restore(self.trainer, state["trainer"], self.history)
        except RuntimeError:
            raise InputError(
                f"The weights in {folder.path} do not fit this model. Pass the run's network."
            ) from None
        if not computes_alike(self._signature(), state["signature"], in_training=True):
            raise InputError(
                f"The network has changed: with the weights in {folder.path} it no longer computes "
                "what it did. Restore its code to resume, or train into another folder."
            )
        for live, kept in zip(self.best, state["best"], strict=False):
            self.best[live] = Best(**kept)
        self.epoch_began, self.start = state["epoch_began"], self.start - state["seconds"]
        self._look_for_collapse(self.history[self.best[False].epoch - 1 :])
        return state["progress"]

    def finish(self, folder: RunFolder) -> None:
        def write() -> None:
            HistoryWriter(folder.path).write_table(self.history)
            folder.write_info(self.info(finished=True))
            folder.state.unlink(missing_ok=True)
            (folder.path / JOURNAL).unlink(missing_ok=True)

        self.plan.world.on_leader(write)

    def _signature(self) -> Signature:
        plan = self.plan
        return signature(plan.model, plan.info.image_shape) if plan.has_own_network else {}

    def _publish(self, folder: RunFolder) -> None:
        for live, network in self.networks.items():
            latest = network.module.state_dict()
            self.delivery.write(folder.weights("last", live), latest, self.temperatures[live])
            best = self.best[live]
            if best.weights and self._written.get(live) != best.epoch:
                self.delivery.write(folder.weights("best", live), best.weights, best.temperature)
                self._written[live] = best.epoch
        folder.write_info(self.info(finished=False))


def _state_of(trainer: Trainer) -> dict[str, Any]:
    """Everything needed to go on from this step, the model's weights included."""
    return {
        "step": trainer.clock.step,
        "epochs": {"origin": trainer.clock.origin, "batches": trainer.clock.batches},
        "diagnostics": trainer.world.all_gather(trainer.diagnostics.state_dict()),
        "history": trainer.history[-1:],
        "model": trainer.network.module.state_dict(),
        "optimiser": {str(k): v for k, v in trainer.optimiser.state_dict()["state"].items()},
        "averages": {k: v.network.module.state_dict() for k, v in trainer.averages.items()},
        "tables": trainer.tables,
        "watch": trainer.watch.state_dict() if trainer.watch else {},
    }


def _restore(trainer: Trainer, state: dict[str, Any], history: History) -> None:
    trainer.clock.step = state["step"]
    trainer.clock.origin = tuple(state["epochs"]["origin"])
    trainer.clock.batches = state["epochs"]["batches"] or trainer.clock.batches
    ours = state["diagnostics"][trainer.world.rank :: trainer.world.size]  # the team may be another
    trainer.diagnostics.restore(ours, trainer.network.runtime.device)
    trainer.history = list(state["history"])
    trainer.network.module.load_state_dict(state["model"])
    trainer.guard_against_overfitting(history, since=0)
    for name, weights in state["averages"].items():
        trainer.averages[name].network.module.load_state_dict(weights)
    if trainer.watch:
        trainer.watch.load_state_dict(state["watch"])
    device = trainer.network.runtime.device
    trainer.tables.update({name: table.to(device) for name, table in state["tables"].items()})
    moments = {int(position): entry for position, entry in state["optimiser"].items()}
    trainer.optimiser.load_state_dict(trainer.optimiser.state_dict() | {"state": moments})
    # Fused kernels walk raw memory, so each moment must have its weight's device and layout.
    for weight, entry in trainer.optimiser.state.items():
        for key, moment in entry.items():
            like = weight if moment.shape == weight.shape else moment
            entry[key] = torch.empty_like(like, device=device).copy_(moment)


def how_to_continue(folder: Path, config: Config, world: World) -> str:
    objects = [key for key in ("model", "data", "val") if getattr(config, key) == FROM_PYTHON]
    if any(term.get("kind") == "custom" for term in config.parts["loss"]):
        objects.append("method")
    if objects:
        again = ", ".join(f"{key}=..." for key in objects)
        return f"To continue: unshaken.resume({str(folder)!r}, {again})"
    path = str(folder)
    words = ["unshaken", "resume", f"./{path}" if path.startswith("-") else path]
    if config.model and models.runs_code(config.model):
        words += ["--model", config.model, *["--trust"] * config.model.endswith(".pt2")]
    if world.local_size < world.size:
        return f"To continue, start the same job again. On one machine: {shlex.join(words)}"
    if world.size > 1:
        words += ["--devices", str(world.size)]
    return f"To continue: {shlex.join(words)}"
