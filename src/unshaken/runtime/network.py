"""Run the forward passes of a model that is being trained."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from unshaken.runtime.features import capturing
from unshaken.runtime.hardware import Runtime, at_least_two
from unshaken.runtime.isolation import keeping_buffers

if TYPE_CHECKING:
    from unshaken.acceleration.folding import Folded

Forward = Callable[[nn.Module, Tensor], Tensor]


class Network:
    """This wraps a module so that each pass chooses train or eval mode, and micro-batches."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self.module = module
        self.runtime = runtime
        norms = [layer for layer in module.modules() if isinstance(layer, _NormBase)]
        self._frozen = [layer for layer in norms if _is_frozen(layer, module)]
        self._tracking = [n for n in norms if n.track_running_stats and n not in self._frozen]
        self.keeps_statistics = bool(self._tracking)
        self.set_mode(module.training)
        self.folded: Folded | None = None
        self.compiler: Forward | None = None
        """This is `runtime.forward`, compiled. Like `folded`, only `accelerated` uses it."""
        self._forward: Forward = runtime.forward
        self._active_fold: Folded | None = None
        self._fold_is_current = False

    @contextmanager
    def accelerated(self, compiled: bool) -> Iterator[None]:
        """Use the folded copy, and the compiled forward pass if asked, for one training step."""
        self._active_fold = self.folded
        self._forward = self.compiler if compiled and self.compiler else self.runtime.forward
        self.refold()
        try:
            yield
        finally:
            self._active_fold, self._forward = None, self.runtime.forward

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        before, self._forward = self._forward, self.runtime.forward
        try:
            yield
        finally:
            self._forward = before

    def refold(self) -> None:
        """Mark the folded copy as stale, after the weights or statistics have changed."""
        self._fold_is_current = False

    @property
    def statistics(self) -> list[Tensor]:
        """Return the running means and variances that training changes."""
        pairs = ((layer.running_mean, layer.running_var) for layer in self._tracking)
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    def evaluating(self, images: Tensor) -> Tensor:
        """Run an eval-mode pass, and return its logits."""
        if self._active_fold is None:
            return self._logits(at_least_two(images), training=False)[: len(images)]
        if not self._fold_is_current:
            self._active_fold.refresh()
            self._fold_is_current = True
        return self._forward(self._active_fold.module, at_least_two(images))[: len(images)]

    def training(self, images: Tensor) -> Tensor:
        """Run a train-mode pass, which updates BatchNorm's running statistics."""
        return self._logits(images, training=True)

    def with_features(
        self, images: Tensor, layers: Sequence[str]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run a train-mode pass, and return its logits and the outputs of these layers."""
        if not layers:
            return self.training(images), {}
        passes = []
        with self.uncompiled():  # compiled code ignores new hooks
            for part in self._micro_batches(images):
                with capturing(self.module, layers) as found:
                    split = len(part) < len(images)
                    passes.append((self._run(part, training=True, recomputed=split), found))
        features = {name: torch.cat([each[name] for _, each in passes]) for name in found}
        logits = torch.cat([each for each, _ in passes])
        return logits, {name: value.to(images.dtype) for name, value in features.items()}

    def set_mode(self, training: bool) -> None:
        self.module.train(training)
        for layer in self._frozen:
            layer.eval()

    def _logits(self, images: Tensor, training: bool) -> Tensor:
        if len(parts := self._micro_batches(images)) == 1:
            return self._run(images, training, recomputed=False)
        return torch.cat([self._run(part, training, recomputed=True) for part in parts])

    def _micro_batches(self, images: Tensor) -> Sequence[Tensor]:
        most = self.runtime.micro_batch_size or len(images)
        count = min(math.ceil(len(images) / most), len(images) // 2)
        return [images] if count < 2 else images.tensor_split(count)

    def _run(self, images: Tensor, training: bool, recomputed: bool) -> Tensor:
        if self.module.training != training:
            self.set_mode(training)
        if training and self.keeps_statistics:
            self.refold()
        if recomputed:
            return self._micro_batch(images, training)
        return self._forward(self.module, images)

    def _micro_batch(self, images: Tensor, training: bool) -> Tensor:
        """Keep no activations, and let the backward pass recompute them per micro-batch.

        So gradients accumulate in the memory of one micro-batch, while losses that couple the
        batch, such as the nuclear norm, still see all of its logits.
        """
        if not torch.is_grad_enabled():
            return self.runtime.forward(self.module, images)
        return checkpoint(
            partial(self.runtime.forward, self.module),
            images,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _Recomputing(self, training)),
        )


class _Recomputing:
    """This context repeats a pass in its original mode, and preserves the running statistics.

    It is entered once for each backward pass, and a loss term may take gradients of its own.
    """

    def __init__(self, network: Network, training: bool) -> None:
        self._network, self._training, self._stack = network, training, ExitStack()

    def __enter__(self) -> None:
        if self._network.module.training != self._training:
            self._network.set_mode(self._training)
        self._stack.enter_context(keeping_buffers(self._network.module))

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _is_frozen(norm: _NormBase, model: nn.Module) -> bool:
    """A norm is frozen if it is in eval mode in a training model, or its weights take no grad."""
    weights = list(norm.parameters())
    held = bool(weights) and not any(weight.requires_grad for weight in weights)
    return held or (model.training and not norm.training)
