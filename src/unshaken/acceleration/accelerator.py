"""Fold BatchNorm for attacks. On a GPU, also compile if the job is long, and replay whole steps.

Each of them wraps `Trainer.update`, is first checked against it, and is dropped if it fails.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.acceleration import compiling
from unshaken.acceleration.cuda_graphs import CudaGraphs
from unshaken.acceleration.folding import Folded, foldable
from unshaken.acceleration.replay import HostValues, Recorder, Replayer
from unshaken.acceleration.snapshot import Snapshot, check_alike
from unshaken.distributed import SINGLE_PROCESS, Shard
from unshaken.errors import first_line
from unshaken.methods.hooks import State
from unshaken.methods.step import Step
from unshaken.progress import Display
from unshaken.runtime import Network, duplicate, isolated
from unshaken.training.batches import Batch
from unshaken.training.trainer import Trainer

RECORDERS: dict[str, Callable[[], Recorder]] = {"cuda": CudaGraphs}
"""Steps are compiled and replayed only on the device types in this table."""
SECONDS_WORTH_COMPILING = 150  # of plain steps: a cold compilation may take a minute
# In bfloat16, rounding alone moves a deep network's gradients by up to a third of their length.
TOLERANCES = {"output": 0.1, "input gradient": 0.4, "training output": 0.2, "weight gradient": 0.7}


class Accelerator:
    """This tests each speed-up on a trainer, and wraps its `update` with those that work."""

    def __init__(self, trainer: Trainer, display: Display) -> None:
        self.trainer, self.display = trainer, display
        self.networks = [trainer.network, *trainer.context.averages]
        self._update = trainer.update
        self._noted: list[str] = []
        self._on_trial, self._draws_on_host = True, False
        self.device = trainer.network.runtime.device
        self.replayer: Replayer[Step] | None = None
        self._shapes: set[torch.Size | None] = set()
        """These shapes came twice in a row. A short last batch is not worth compiling for."""
        self._last_shape: torch.Size | None = None

    def prepare(self, batch: Batch, always_compile: bool, seconds: float | None) -> None:
        """Try each speed-up on `batch`, leaving no trace. `seconds` is any time limit left."""
        self._shapes.add(batch.images.shape)
        if not self._keeps_its_buffers(batch):
            self._say("The model's buffers do not stay in place as it runs, so steps are plain.")
            return
        if self.device.type in RECORDERS:
            self._try_all(batch, always_compile, seconds)
        else:
            self._try_folding_alone(batch.images[:2])
        self._on_trial, self.trainer.update = False, self.update  # type: ignore[method-assign]

    def _try_folding_alone(self, example: Tensor) -> None:
        """`foldable` checks the outputs, so the model itself need not run."""
        network = self.trainer.network
        try:
            with isolated(0, self.device), torch.no_grad():
                self._fold(example)
                if folded := network.folded:
                    folded.refresh()
                    network.runtime.forward(folded.module, example)  # in the run's precision
        except Exception:  # whatever a model does that a copy cannot follow
            for each in self.networks:
                each.folded = None

    def _try_all(self, batch: Batch, always_compile: bool, seconds: float | None) -> None:
        expected = self._passes(batch)  # the first call also chooses kernels
        self._try("fold BatchNorm in", partial(self._fold, batch.images[:2]), batch, expected)
        if always_compile or (seconds or self._seconds_left(batch)) > SECONDS_WORTH_COMPILING:
            self._try("compile", self._compile, batch, expected)
        if reason := self._why_not_record():
            self._say(f"Steps are not replayed from a graph, because {reason}.")
        else:
            recorder, failed = RECORDERS[self.device.type](), partial(self._give_up, "record")
            self.replayer = Replayer(self._update_with, self.trainer.tensors, recorder, failed)

    def _try(
        self, name: str, way: Callable[[], None], batch: Batch, expected: dict[str, list[Tensor]]
    ) -> None:
        kept = [(network.folded, network.compiler) for network in self.networks]
        try:
            way()
            for what, found in self._passes(batch).items():
                check_alike(found, expected[what], f"its {what}", TOLERANCES[what])
        except Exception as error:  # whatever a model does that these cannot follow
            for network, settings in zip(self.networks, kept, strict=True):
                network.folded, network.compiler = settings
            self._give_up(name, error)

    def _seconds_left(self, batch: Batch) -> float:
        clock, start = self.trainer.clock, time.perf_counter()
        self._passes(batch)["output"][0].sum().item()  # waits for the device
        step_seconds = (time.perf_counter() - start) * self.trainer.method.passes / 4
        return step_seconds * (clock.total_steps - clock.step)

    def release(self) -> None:
        """Unwrap the trainer, and free the graphs and the gradients that live in their memory."""
        vars(self.trainer).pop("update", None)
        self.trainer.optimiser.zero_grad()
        self.replayer = None  # it refers back to this, so it would wait for the garbage collector

    @property
    def in_use(self) -> tuple[str, ...]:
        network, replayer = self.trainer.network, self.replayer
        ways = {
            "folding": network.folded,
            "compilation": network.compiler,
            "graphs": replayer and replayer.has_recordings,
        }
        return tuple(name for name, way in ways.items() if way)

    def update(
        self, images: Tensor, labels: Tensor, index: Tensor | None, share: Shard, notes: State
    ) -> Step:
        with self._accelerating(images):
            if not self.replayer or index is None:
                return self._update(images, labels, index, share, notes)
            self._noted = [*notes]
            return self.replayer(images, labels, index, *notes.values())

    def _update_with(
        self, host_values: HostValues, images: Tensor, labels: Tensor, index: Tensor, *noted: Tensor
    ) -> Step:
        clock, share = self.trainer.clock, SINGLE_PROCESS.shard_of(len(labels))
        for network in self.networks:
            network.refold()
        clock.host_values = host_values
        try:
            notes = dict(zip(self._noted, noted, strict=True))
            return self._update(images, labels, index, share, notes)
        finally:
            clock.host_values = None

    @contextmanager
    def _accelerating(self, images: Tensor) -> Iterator[None]:
        self._shapes |= {images.shape} & {self._last_shape}
        self._last_shape = images.shape
        compiled = images.shape in self._shapes and self.trainer.network.compiler is not None
        with ExitStack() as stack:
            stack.enter_context(_tuning_convolutions())
            if compiled:
                stack.enter_context(compiling.context(self._on_trial))
            for network in self.networks:
                stack.enter_context(network.accelerated(compiled))
            yield

    @contextmanager
    def _trial(self, batch: Batch) -> Iterator[None]:
        before = Snapshot(self.trainer.tensors, self.device)
        try:
            with self._accelerating(batch.images):
                yield
        finally:
            before.restore()

    def _keeps_its_buffers(self, batch: Batch) -> bool:
        """Check that buffers change in place, as folding, graphs and snapshots all require."""
        network = Network(duplicate(self.trainer.network.module), self.trainer.network.runtime)
        before = list(network.module.buffers())
        with isolated(0, self.device), torch.no_grad(), _tuning_convolutions():
            network.training(batch.images)
        return [*map(id, network.module.buffers())] == [*map(id, before)]

    def _passes(self, batch: Batch) -> dict[str, list[Tensor]]:
        """Compute logits and gradients. Whole steps differ, as rounding flips attack signs."""
        network, images = self.trainer.network, batch.images.clone().requires_grad_()
        weights = [weight for weight in network.module.parameters() if weight.requires_grad]
        with self._trial(batch):
            rng_state = torch.get_rng_state()
            attacked = network.evaluating(images)
            input_grad = torch.autograd.grad(F.cross_entropy(attacked, batch.labels), images)
            loss = F.cross_entropy(trained := network.training(batch.images), batch.labels)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            self._draws_on_host = not torch.equal(rng_state, torch.get_rng_state())
        outcomes = [attacked.detach()], [*input_grad], [trained.detach()], [*gradients]
        return dict(zip(TOLERANCES, outcomes, strict=True))

    def _fold(self, example: Tensor) -> None:
        if self.trainer.method.user_code():  # it may train the weights through an eval-mode pass
            return
        pairs = foldable(self.trainer.network.module, example)
        if not pairs and self.device.type not in RECORDERS:  # compiled passes need the frozen copy
            return
        for network in self.networks:
            dtype = torch.bfloat16 if network.runtime.bfloat16 else None
            network.folded = Folded(network.module, pairs, dtype)

    def _compile(self) -> None:
        self.display.say("Compiling the model. The result is kept for later runs.")
        for network in self.networks:
            network.compiler = compiling.compiled(network.runtime.forward)

    def _why_not_record(self) -> str | None:
        if self.trainer.world.size > 1:
            return "several processes share them"
        if not all(part.recordable for part in self.trainer.method.parts().values()):
            return "a part of the method is your own Python code"
        if self._draws_on_host and self.device.type != "cpu":
            return "the model draws random numbers on the host"
        return None

    def _give_up(self, what: str, error: Exception) -> None:
        self._say(f"Cannot {what} this model ({first_line(error)}). Going on without.")

    def _say(self, text: str) -> None:
        """A CPU loses little without its one speed-up, so only a GPU's user is told."""
        if self.device.type in RECORDERS:
            self.display.say(text)


@contextmanager
def _tuning_convolutions() -> Iterator[None]:
    """Training steps have few shapes, so it pays to find each one's fastest kernel."""
    cudnn = torch.backends.cudnn
    # Timings vary, and the choice with them, so not for someone who has asked for repeatable runs.
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    before, cudnn.benchmark = cudnn.benchmark, cudnn.benchmark or not repeatable
    try:
        yield
    finally:
        cudnn.benchmark = before
