"""A blurred (smoothed) gradient, which gets attacks past the kinks and flats of activations."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks.gradient import Slope
from unshaken.runtime.recomputation import Interceptor
from unshaken.threats import Region

WIDTH = 8.0  # times the budget per pixel; anything from 5 to 15 does as well
NARROWEST = 8  # the least width of an interval, in machine epsilons
ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "hardtanh", "hardswish"),
    *("elu", "celu", "selu", "gelu", "silu", "mish", "softplus", "log_sigmoid"),
    *("tanh", "sigmoid", "special_expit", "hardsigmoid", "softsign", "erf", "special_erf"),
}


def blurred(slope: Slope, region: Region, steps: int, strength: float) -> Slope:
    """Wrap `slope` so that its gradient is blurred, by an amount that decays to zero."""
    if not strength:
        return slope
    per_pixel = min(0.3, region.threat.per_pixel(region.centre[0].numel()))

    def read(points: Tensor, step: int) -> tuple[Tensor, Tensor]:
        with Blurred(strength * WIDTH * per_pixel * (1 - step / steps) ** 2):
            return slope(points, step)

    return read


class Blurred(Interceptor):
    """Keeps the forward pass exact, but gives each activation its mean slope over an interval.

    A unit that is off, but that the budget could turn on, then shows in the gradient. `width` is
    half the interval, as a multiple of the mean size of the layer's input.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        applies = name.removesuffix("_") in ACTIVATIONS and args and args[0].requires_grad
        if not (applies and args[0].ndim > 1 and self.width):
            return func(*args, **kwargs)
        live, rest, in_place = args[0], args[1:], kwargs.get("inplace") or name.endswith("_")
        with torch.no_grad():
            size = live.abs().mean(tuple(range(1, live.ndim)), keepdim=True)
            if name.removesuffix("_") == "relu":  # in closed form: the share that lies above zero
                slope = F.hardsigmoid(live / _above_zero(size * (self.width / 3)), inplace=True)
            else:
                slope = self._mean_slope(lambda x: func(x, *rest, **kwargs), live, size)
            exact = func(live.clone() if in_place else live, *rest, **kwargs)
        result = _WithSlope.apply(exact, live, slope)
        return live.copy_(result) if in_place else result

    def _mean_slope(self, activate: Callable[[Tensor], Tensor], at: Tensor, size: Tensor) -> Tensor:
        # Over a narrow interval, the rise would be mostly rounding error.
        coarse = self.width < NARROWEST * torch.finfo(at.dtype).eps
        centre = at.to(torch.promote_types(at.dtype, torch.float32)) if coarse else at
        half = _above_zero(size * max(self.width, NARROWEST * torch.finfo(centre.dtype).eps))
        with torch.autocast(at.device.type, enabled=False) if coarse else nullcontext():
            rise = activate(centre + half).sub_(activate(centre - half))
        return rise.div_(2 * half).to(at.dtype)


def _above_zero(sizes: Tensor) -> Tensor:
    return sizes.clamp_min_(torch.finfo(sizes.dtype).tiny)


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, source: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        ctx.mark_dirty(output)  # so that it is not taken for a view, which may not be changed
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient * ctx.saved_tensors[0], None
