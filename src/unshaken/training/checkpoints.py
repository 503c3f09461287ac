"""Save a run to its folder, and read it back.

No random state is saved, because each step's and each epoch's follows from the run's seed.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from unshaken import migrations, models
from unshaken.config import FROM_PYTHON, ResolvedConfig
from unshaken.distributed import World
from unshaken.errors import InputError
from unshaken.models.signature import Signature, computes_alike, signature
from unshaken.runs import RunFolder, files
from unshaken.runs.folder import PARTS
from unshaken.runs.history import JOURNAL, read_journal
from unshaken.runtime import load_state
from unshaken.training.best_epoch import EpochSelector
from unshaken.training.checkpoint_writer import Checkpoint, CheckpointWriter
from unshaken.training.delivering import Delivery, WeightsFile
from unshaken.training.method_choice import saved_method
from unshaken.training.trainer import Trainer
from unshaken.user_code import names_code


class Checkpointer:
    """Writes the state that resuming needs, and after each epoch the weights and metrics."""

    def __init__(
        self, folder: RunFolder, trainer: Trainer, selector: EpochSelector, delivery: Delivery
    ) -> None:
        self.folder, self.trainer = folder, trainer
        self.selector, self.delivery = selector, delivery
        self.plan, self.writer = delivery.plan, CheckpointWriter(folder)
        self._written: dict[bool, int] = {}

    def save(self, position: dict[str, float], epoch_is_new: bool, at_once: bool) -> None:
        trainer = self.trainer.state_dict()
        history = [*trainer.pop("history")]  # it has a file of its own, which only grows

        def submit() -> None:
            state = {"trainer": trainer, "best": self.selector.state_dict(), **position}
            state |= {"epochs_done": len(history), "signature": self._signature()}
            info = self.selector.info(finished=False) if epoch_is_new else None
            weights = dict(self._changed_weights()) if epoch_is_new else {}
            self.writer.submit(Checkpoint(history, weights, info, state), at_once)

        self.plan.world.on_leader(submit)

    def restore(self) -> dict[str, Any] | None:
        """Returns the `position` that was saved, or None if there is no checkpoint."""
        if (state := self.plan.world.on_leader(self._read)) is None:
            return None
        try:
            load_state(self.plan.model, state["trainer"]["model"])
            if not computes_alike(self._signature(), state["signature"], in_training=True):
                raise InputError(
                    f"The network has changed: with the weights in {self.folder.path} it no longer "
                    "computes or trains as it did. Restore its code to resume, or train into "
                    "another folder."
                )
            self.trainer.load_state_dict(state["trainer"])
        except RuntimeError as error:
            detail = str(error).partition("\n")[2].strip()[:200]
            raise InputError(
                f"The weights in {self.folder.path} do not fit this model or method. {detail} "
                "Pass the run's own."
            ) from None
        self.selector.load_state_dict(state["best"])
        return state

    def finish(self) -> None:
        def write() -> None:
            self.writer.flush()
            self.writer.history.write_table(self.trainer.history)
            if learnt := self._part_parameters():
                files.write_tensors(self.folder.path / PARTS, learnt)
            self.folder.write_info(self.selector.info(finished=True))
            self.folder.state.unlink(missing_ok=True)
            (self.folder.path / JOURNAL).unlink(missing_ok=True)

        self.plan.world.on_leader(write)

    def _read(self) -> dict[str, Any] | None:
        if not self.folder.state.exists():
            return None
        plan, state = self.plan, files.read_tree(self.folder.state)
        sizes = self.trainer.clock.batches, plan.training.indices, plan.index_size
        state = migrations.checkpoint(state, plan.method, *sizes)
        if "history" not in state["trainer"]:
            state["trainer"]["history"] = read_journal(self.folder.path, state["epochs_done"])
        return state

    def _part_parameters(self) -> dict[str, Tensor]:
        trained, parts = {*self.trainer.part_parameters}, self.plan.method.user_code()
        modules = [(name, part) for name, part in parts if isinstance(part, nn.Module)]
        named = (pair for name, module in modules for pair in module.named_parameters(name))
        return {key: parameter for key, parameter in named if parameter in trained}

    def _signature(self) -> Signature:
        plan = self.plan
        return signature(plan.model, plan.info.image_shape) if plan.has_own_network else {}

    def _changed_weights(self) -> Iterator[tuple[Path, WeightsFile]]:
        for live, network in self.selector.networks.items():
            latest, best = network.module.state_dict(), self.selector.best[live]
            temperature, path = self.selector.temperatures[live], self.folder.weights
            yield path("last", live), self.delivery.file(latest, temperature)
            if best.weights and self._written.get(live) != best.epoch:
                yield path("best", live), self.delivery.file(best.weights, best.temperature)
                self._written[live] = best.epoch


def names_to_repeat(config: ResolvedConfig) -> list[str]:
    """The settings beside the model that name code, which a resumed run must be given again."""
    code = {"method": names_code(config.method), "teacher": models.runs_code(config.teacher or "")}
    return [key for key in code if code[key]]


def how_to_continue(folder: Path, config: ResolvedConfig, world: World) -> str:
    objects = [key for key, value in config if value == FROM_PYTHON]
    needs_method = names_code(config.method) or saved_method(config).user_code()
    if objects or (needs_method and not names_code(config.method)):
        again = ", ".join(f"{key}=..." for key in [*objects, *["method"] * bool(needs_method)])
        return f"To continue: unshaken.resume({str(folder)!r}, {again})"
    path = str(folder)
    words = ["unshaken", "resume", f"./{path}" if path.startswith("-") else path]
    again_named = [*["model"] * models.runs_code(config.model), *names_to_repeat(config)]
    for key in again_named:
        words += [f"--{key}", getattr(config, key)]
    if any(getattr(config, key).endswith(".pt2") for key in again_named):
        words.append("--trust")
    if world.local_size < world.size:
        return f"To continue, start the same job again. On one machine: {shlex.join(words)}"
    if world.size > 1:
        words += ["--devices", str(world.size)]
    return f"To continue: {shlex.join(words)}"
