"""On a GPU: fold BatchNorm for attacks, compile if the job is long, and replay whole steps.

Each of them wraps `Trainer.descend`, is first checked against it, and is dropped if it fails.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from unshaken.data.named import cache_folder
from unshaken.errors import first_line
from unshaken.progress import Display
from unshaken.runtime import ALONE, Share
from unshaken.runtime.folding import Folded, foldable
from unshaken.runtime.rehearsal import Snapshot, check_alike
from unshaken.runtime.replay import CudaGraphs, Recorder, Replayer, Script
from unshaken.training.batches import Batch
from unshaken.training.parts import Custom, Hybrid
from unshaken.training.trainer import Descent, Trainer

RECORDERS: dict[str, Callable[[], Recorder]] = {"cuda": CudaGraphs}
"""By the type of device that is accelerated."""
COMPILER = "inductor"
SECONDS_WORTH_COMPILING = 150  # of plain steps: a cold compilation may take a minute
ROOM_FOR_GRAPHS = 0.4  # of the card, since recorded steps keep memory apart from plain ones
# Another rounding, or other dropout, moves a gradient this far. A fault moves it by its own length.
TOLERANCE = 0.6


class Accelerator:
    def __init__(self, trainer: Trainer, display: Display) -> None:
        self.trainer, self.display = trainer, display
        self.networks = [trainer.network, *(each.network for each in trainer.averages.values())]
        self.device = trainer.network.runtime.device
        self.replayer: Replayer[Descent] | None = None
        self._compiled_shape: torch.Size | None = None

    def prepare(self, batch: Batch, always_compile: bool, seconds: float | None) -> None:
        """Rehearse on `batch`, which leaves no trace. `seconds` is the time left, if it is set."""
        trainer, clock = self.trainer, self.trainer.clock
        self._rehearse(batch)
        start, expected = time.perf_counter(), self._rehearse(batch)
        seconds = seconds or (time.perf_counter() - start) * (clock.total_steps - clock.step)
        ways: dict[str, Callable[[], None]] = {
            "fold BatchNorm in": partial(self._fold, batch.images[:2])
        }
        if always_compile or seconds > SECONDS_WORTH_COMPILING:
            ways["compile"] = partial(self._compile, batch.images.shape)
        for name, way in ways.items():
            kept = [(network.folded, network.compiler) for network in self.networks]
            try:
                way()
                check_alike(self._rehearse(batch), expected, "its gradient", TOLERANCE)
            except Exception as error:  # whatever a model does that these cannot follow
                for network, settings in zip(self.networks, kept, strict=True):
                    network.folded, network.compiler = settings
                self._give_up(name, error)
        if reason := self._against_recording():
            self.display.say(f"Steps are not replayed from a graph, because {reason}.")
        else:
            recorder, failed = RECORDERS[self.device.type](), partial(self._give_up, "record")
            self.replayer = Replayer(self._scripted, trainer.tensors, recorder, failed)
        trainer.accelerator = self

    def __call__(
        self, images: Tensor, labels: Tensor, index: Tensor | None, share: Share
    ) -> Descent:
        trainer = self.trainer
        if trainer.audit_is_due:  # it reads from the device, and may take the weights back
            return trainer.descend(images, labels, index, share)
        with self._accelerating(images):
            if self.replayer and index is not None and trainer.is_warm:
                return self.replayer(images, labels, index)
            return trainer.descend(images, labels, index, share)

    def _scripted(self, script: Script, images: Tensor, labels: Tensor, index: Tensor) -> Descent:
        clock = self.trainer.clock
        for network in self.networks:
            network.refold()
        clock.script = script
        try:
            return self.trainer.descend(images, labels, index, ALONE.share_of(len(labels)))
        finally:
            clock.script = None

    @contextmanager
    def _accelerating(self, images: Tensor) -> Iterator[None]:
        """A short last batch is not worth compiling for."""
        compiled = images.shape == self._compiled_shape
        with ExitStack() as stack:
            stack.enter_context(_tuning_convolutions())
            if compiled:
                stack.enter_context(_lasting_cache())
                # Each kind of pass of each model counts against this limit, for the whole process.
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
            for network in self.networks:
                stack.enter_context(network.accelerated(compiled))
            yield

    def _rehearse(self, batch: Batch) -> list[Tensor]:
        """One step's gradients, at the full budget. Alone, so that a failure holds nobody up."""
        trainer, before = self.trainer, Snapshot(self.trainer.tensors, self.device)
        share = ALONE.share_of(len(batch.labels))
        try:
            with self._accelerating(batch.images):
                trainer.descend(*batch[:3], share, rehearsal=True)
            weights = trainer.network.module.parameters()
            return [weight.grad.cpu() for weight in weights if weight.grad is not None]
        finally:
            before.restore()

    def _fold(self, example: Tensor) -> None:
        pairs = foldable(self.trainer.network.module, example)
        for network in self.networks:
            dtype = torch.bfloat16 if network.runtime.bfloat16 else None
            network.folded = Folded(network.module, pairs, dtype)

    def _compile(self, shape: torch.Size) -> None:
        self.display.say("Compiling the model. The result is kept for later runs.")
        self._compiled_shape = shape
        for network in self.networks:
            network.compiler = torch.compile(
                network.runtime.forward, backend=COMPILER, dynamic=False
            )

    def _against_recording(self) -> str | None:
        method = self.trainer.method
        if self.trainer.team.size > 1:
            return "several processes share them"
        if isinstance(method.attack, Hybrid):
            return "the hybrid attack chooses its passes by each batch's loss"
        if any(isinstance(term, Custom) for term in method.loss):
            return "a loss term is your own Python code"
        if self.device.type == "cuda":
            used, (_, total) = torch.cuda.max_memory_allocated(), torch.cuda.mem_get_info()
            return "there is too little memory to spare" if used > ROOM_FOR_GRAPHS * total else None
        return None

    def _give_up(self, what: str, error: Exception) -> None:
        self.display.say(f"Cannot {what} this model ({first_line(error)}). Going on without.")


@contextmanager
def _tuning_convolutions() -> Iterator[None]:
    """Training steps have few shapes, so it pays to find each one's fastest kernel."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def _lasting_cache() -> Iterator[None]:
    """PyTorch's own place is in the temporary folder, which a restart empties."""
    before = os.environ.get(key := "TORCHINDUCTOR_CACHE_DIR")
    if before is None or before.startswith(os.path.join(tempfile.gettempdir(), "torchinductor_")):  # noqa: PTH118
        os.environ[key] = str(cache_folder() / "compiled")
    try:
        yield
    finally:
        os.environ.pop(key, None)
        os.environ.update({} if before is None else {key: before})
