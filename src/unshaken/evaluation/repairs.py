"""Restore a model's masked gradient, without changing what its forward pass computes."""

from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from unshaken.runtime import graph
from unshaken.runtime.recomputation import Interceptor

SQUASHING = {"softmax", "log_softmax", "sigmoid", "expit"}
FIRST_LAYERS = {"conv2d", "linear", "matmul", "mm"}
MIN_CORRELATION = 0.5  # from here on, a layer's input counts as a preprocessed image


class Repair(IntEnum):
    """How much is done to restore the gradient. Each level includes those before it."""

    NONE = 0
    ROUNDING = 1
    """Pass the gradient straight through rounding."""
    DEEP = 2
    """Override no_grad and detach, drop NaN gradients, and treat preprocessing as linear."""
    DETACHED = 3
    """Hide the graph from the model, which may hand its input to NumPy or Pillow."""


class RepairingMode(Interceptor):
    """Intercepts the PyTorch calls of a forward pass, to repair them and to look for the logits."""

    def __init__(self, repair: Repair, images: Tensor) -> None:
        super().__init__()
        self.repair, self.images = repair, images
        self.seen: dict[str, list[Tensor]] = defaultdict(list)
        """Possible logits: the inputs of softmax or sigmoid, and the outputs of linear layers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if self.repair < Repair.DEEP:
            result = func(*args, **kwargs)
        elif name == "detach" and self.repair < Repair.DETACHED:
            result = args[0]
        else:
            with torch.enable_grad():
                bridged = [self._bridged(args[0]), *args[1:]] if name in FIRST_LAYERS else args
                result = func(*bridged, **kwargs)
        if isinstance(result, Tensor) and result.is_quantized:
            return result
        if name in SQUASHING and args:
            self.seen[name].append(args[0])
        elif name == "linear":
            self.seen[name].append(result)
        return result

    def _bridged(self, value: Tensor) -> Tensor:
        """If `value` is a preprocessed copy of the images, give it the gradient of a linear fit."""
        if value.numel() != self.images.numel():
            return value
        # Channel by channel, since each may have been standardised in its own way.
        source = self.images.transpose(0, 1).flatten(1)
        processed = value.detach().reshape(self.images.shape).transpose(0, 1).flatten(1)
        a, b = (part - part.mean(1, keepdim=True) for part in (source.detach(), processed))
        if not torch.cosine_similarity(a, b).abs().mean() > MIN_CORRELATION:
            return value
        slope = (a * b).sum(1) / a.square().sum(1).clamp_min(1e-12)
        link = (self.images - self.images.detach()) * slope.view(-1, 1, 1)
        return value.detach() + link.reshape(value.shape).to(value.dtype)


def repair_backward(logits: Tensor, repair: Repair) -> bool:
    """Patch the backward graph of `logits`, and return whether it contains any rounding."""
    rounded = False
    for node in graph.nodes(logits) if repair else ():
        if graph.kind(node) in graph.ROUNDING:
            graph.pass_straight_through(node)
            rounded = True
        elif repair >= Repair.DEEP and node.next_functions:
            graph.drop_nans(node)
    return rounded
