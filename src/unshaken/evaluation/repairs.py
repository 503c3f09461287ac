"""Give a model its gradient back, without changing what it computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROUNDING = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
SQUASHING = {"softmax", "log_softmax", "sigmoid", "expit"}
FIRST_LAYERS = {"conv2d", "linear", "matmul", "mm"}
LIKENESS = 0.5  # the correlation from which a layer's input counts as a version of the image


@dataclass(frozen=True)
class Repair:
    """How much to do. Rounding is always passed straight through."""

    deep: bool = False
    """Override no_grad, drop NaNs on the way back, and treat preprocessing as linear."""
    detached: bool = False
    """Hide the graph from the model, which may hand its input to NumPy or Pillow."""


class Repairing(TorchFunctionMode):
    """Sees each PyTorch call of one forward pass."""

    def __init__(self, repair: Repair, images: Tensor) -> None:
        super().__init__()
        self.repair = repair
        self.images = images
        self.rounded = False
        self._deep = repair.deep and images.requires_grad
        self._last_squash: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is None:
            return func(*args, **kwargs) if not self._deep else self._with_graph(func, args, kwargs)
        if first.requires_grad and name.removesuffix("_") in ROUNDING:
            self.rounded = True
            exact = func(first.detach().clone(), *args[1:], **kwargs)
            passed = exact + (first - first.detach())
            return first.copy_(passed) if name.endswith("_") else passed
        if self._deep and name == "detach" and not self.repair.detached:
            return first
        if self._deep and name in FIRST_LAYERS:
            args = (self._bridged(first), *args[1:])
        result = self._with_graph(func, args, kwargs) if self._deep else func(*args, **kwargs)
        if name in SQUASHING:
            self._last_squash = (name, first, result)
        return result

    def unsquashed(self, output: Tensor) -> tuple[str, Tensor] | None:
        """If the output is that of a softmax or sigmoid: its name, and the logits that went in."""
        if self._last_squash is None:
            return None
        name, logits, result = self._last_squash
        same = result.numel() == output.numel() and torch.equal(result.view_as(output), output)
        return (name, logits.reshape(output.shape)) if same else None

    @staticmethod
    def _with_graph(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch.enable_grad():
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.grad_fn is not None:
            result.grad_fn.register_hook(_finite_gradients)
        return result

    @torch.enable_grad()
    def _bridged(self, value: Tensor) -> Tensor:
        """If `value` is a processed copy of the images, tie it to them by a straight line."""
        if value.numel() != self.images.numel():
            return value
        # Channel by channel, since each may have been standardised in its own way.
        source = self.images.transpose(0, 1).flatten(1)
        processed = value.detach().reshape(self.images.shape).transpose(0, 1).flatten(1)
        a, b = (part - part.mean(1, keepdim=True) for part in (source.detach(), processed))
        if not torch.cosine_similarity(a, b).abs().mean() > LIKENESS:
            return value
        slope = (a * b).sum(1) / a.square().sum(1).clamp_min(1e-12)
        link = (self.images - self.images.detach()) * slope.view(-1, 1, 1)
        return value.detach() + link.reshape(value.shape).to(value.dtype)


def _finite_gradients(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(g if g is None else g.nan_to_num(0.0, 0.0, 0.0) for g in gradients)
