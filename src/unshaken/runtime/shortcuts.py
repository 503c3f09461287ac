"""Compute the same results faster, for operations that are slow in channels-last on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.runtime import winograd
from unshaken.runtime.operators import is_watched
from unshaken.runtime.recomputation import Interceptor

FLATTENING = {torch.flatten, Tensor.flatten, Tensor.reshape, Tensor.view}
FEW_CHANNELS = 4
# Winograd's method trades arithmetic for memory traffic, at prices that we measured under AVX2.
HAS_SLOW_ARITHMETIC = torch.backends.cpu.get_cpu_capability() == "AVX2"


class Shortcuts(Interceptor):
    """This mode swaps in the faster operations as they are called, so it works on any model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and not kwargs and len(args) == 7:
            images, weight, bias, stride, padding, *_ = args
            if _is_thin(*args):
                output = func(images.detach(), *args[1:])
                return _ByPhases.apply(output, images, weight, stride[0], padding)
            if _suits_winograd(*args):
                return winograd.convolve(images, weight, bias)
        if func in FLATTENING and args and args[0].ndim == 4 and not args[0].is_contiguous():
            flat = func(_Transposed.apply(args[0]), *args[1:], **kwargs or {})
            if flat.ndim == 2:
                return flat
        return func(*args, **kwargs or {})


class _Transposed(torch.autograd.Function):
    """This makes features contiguous, and converts their gradient back to channels-last.

    Otherwise the layers before a flatten get gradients in the wrong layout, and take a slow path.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=torch.channels_last)


def _suits_winograd(
    images: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    return (
        HAS_SLOW_ARITHMETIC
        and not torch.compiler.is_compiling()  # it would unroll every row of tiles
        and images.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and images.ndim == weight.ndim == 4
        and images.shape[1] == weight.shape[1]
        and (stride, dilation, groups) == ((1, 1), (1, 1), 1)
        and padding == (weight.shape[2] // 2,) * 2
        and winograd.is_quicker(images, weight)
        and not is_watched()  # bounds, for one, must see a convolution as a convolution
    )


def _is_thin(
    images: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    return (
        images.requires_grad
        and images.ndim == 4
        and images.shape[1] <= FEW_CHANNELS
        and all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, padding, dilation))
        and stride[0] == stride[1] > 1
        and (dilation, groups) == ((1, 1), 1)
    )


class _ByPhases(torch.autograd.Function):
    """This computes the input gradient of a strided convolution with few input channels.

    The native kernel fills only that many lanes of each vector. One unstrided convolution with an
    output channel for each phase of the stride fills more of them, and is about twice as fast.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, images: Tensor, weight: Tensor, stride: int, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.mark_dirty(output)  # so that it is not taken for a view, which may not be changed
        ctx.geometry = images.shape[2:], stride, padding
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), ((height, width), stride, (top, left)) = ctx.saved_tensors, ctx.geometry
        outputs, channels, *kernel = weight.shape
        rows, columns = (math.ceil(side / stride) for side in kernel)
        weight = F.pad(weight, (0, columns * stride - kernel[1], 0, rows * stride - kernel[0]))
        phases = weight.reshape(outputs, channels, rows, stride, columns, stride).flip(2, 4)
        phases = phases.permute(3, 5, 1, 0, 2, 4).reshape(-1, outputs, rows, columns)
        spread = F.conv2d(gradient, phases.to(gradient.dtype), padding=(rows - 1, columns - 1))
        # This is `pixel_shuffle`, but it copies all the channels of `stride` pixels at a time.
        interleaved = spread.movedim(1, 3).unflatten(3, (stride, -1)).transpose(2, 3)
        padded = interleaved.flatten(1, 2).flatten(2).unflatten(2, (-1, channels)).movedim(3, 1)
        right, bottom = left + width - padded.shape[3], top + height - padded.shape[2]
        return gradient, F.pad(padded, (-left, right, -top, bottom)), None, None, None
