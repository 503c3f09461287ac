"""ONNX's operators in PyTorch.

A function takes a node's inputs in order and its attributes by name. Later opsets turned many
attributes into inputs of the same name, so one signature serves both. Integer layers compute in
floating point, and round as they should, so that a gradient can pass through them.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Operator = Callable[..., Any]
TYPES = {2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}


def _ints(values: Any) -> list[int]:
    values = values.flatten().tolist() if isinstance(values, Tensor) else values
    return [int(value) for value in values or ()]


def _pairs(pads: list[int]) -> list[int]:
    """ONNX lists all beginnings and then all ends. PyTorch lists pairs, last dimension first."""
    half = len(pads) // 2
    return [pad for axis in reversed(range(half)) for pad in (pads[axis], pads[half + axis])]


def _window(x: Tensor, kernel: Any, options: dict[str, Any]) -> tuple[list[int], ...]:
    """Return the pads, strides and dilations of a convolution or a pooling."""
    ones, mode = [1] * len(kernel), options.get("auto_pad", "")
    strides, dilations = options.get("strides", ones), options.get("dilations", ones)
    if not mode.startswith("SAME"):
        return options.get("pads", [0] * 2 * len(kernel)), strides, dilations
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + (k - 1) * dilation + 1 - size)
        for size, k, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less + more if mode == "SAME_UPPER" else more + less), strides, dilations


def _evenly(x: Tensor, pads: list[int], fill: float = 0) -> tuple[Tensor, list[int]]:
    """Pad the input itself if its two sides need different amounts, which layers cannot give."""
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return (
        (x, before) if before == after else (F.pad(x, _pairs(pads), value=fill), [0] * len(after))
    )


def _conv(x: Tensor, weight: Tensor, bias: Any = None, group: int = 1, **options: Any) -> Tensor:
    pads, strides, dilations = _window(x, weight.shape[2:], options)
    x, padding = _evenly(x, pads)
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](
        x, weight, bias, strides, padding, dilations, group
    )


def _max_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Tensor:
    pads, strides, dilations = _window(x, kernel_shape, options)
    x, padding = _evenly(x, pads, -math.inf)
    return F.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _average_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Tensor:
    pads, strides, _ = _window(x, kernel_shape, options)

    def pooled(values: Tensor) -> Tensor:
        values, padding = _evenly(values, pads)
        return F.avg_pool2d(values, kernel_shape, strides, padding, bool(ceil_mode))

    counts_pads = options.get("count_include_pad") or not any(pads)
    return pooled(x) if counts_pads else pooled(x) / pooled(torch.ones_like(x[:1, :1]))


def _gemm(a: Tensor, b: Tensor, c: Any = 0, alpha: float = 1, beta: float = 1, **turn: int) -> Any:
    product = F.linear(a.T if turn.get("transA") else a, b if turn.get("transB") else b.T)
    return alpha * product + beta * (0 if c is None else c)


def _reduction(function: Operator) -> Operator:
    def run(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if not _ints(axes) and noop_with_empty_axes:
            return x
        return function(x, dim=_ints(axes) or [*range(x.ndim)], keepdim=bool(keepdims))

    return run


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    sizes = enumerate(_ints(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _ints(axes)), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(_ints(starts))
    spans = map(slice, _ints(starts), _ints(ends), _ints(steps) or [1] * count)
    for axis, span in zip(_ints(axes) or range(count), spans, strict=True):
        kept = range(x.shape[axis])[span]
        x = _gather(x, torch.tensor(kept, dtype=torch.long), axis)
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: Any = (*[slice(None)] * (axis % x.ndim), indices.long().to(x.device))
    return x[index]


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return tuple(x.split(_ints(split) or math.ceil(x.shape[axis] / num_outputs), axis))


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    amounts, padded = _ints(pads), _ints(axes) or range(x.ndim)
    whole = [0] * 2 * x.ndim
    for at, axis in enumerate(padded):
        whole[axis % x.ndim], whole[axis % x.ndim + x.ndim] = amounts[at], amounts[at + len(padded)]
    if mode == "constant":
        return F.pad(x, _pairs(whole), value=0 if value is None else float(value))
    return F.pad(x, _pairs(whole)[:4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _resize(x: Tensor, _: Any = None, scales: Any = None, sizes: Any = None, **how: Any) -> Tensor:
    size = _ints(sizes) or _ints(torch.tensor(x.shape[-2:]) * scales[-2:].cpu())
    if (mode := how.get("mode", "nearest")) == "nearest":
        return F.interpolate(x, size[-2:])
    corners = how.get("coordinate_transformation_mode") == "align_corners"
    return F.interpolate(
        x, size[-2:], mode=f"bi{mode}", align_corners=corners, antialias=bool(how.get("antialias"))
    )


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    if to in (2, 3, 6) and x.is_floating_point():  # pixels, or the values of integer layers
        return x.trunc()
    return x.to(TYPES.get(to, torch.float32))


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    limits = [None if limit is None else float(limit) for limit in (min, max)]
    return x if limits == [None, None] else x.clamp(*limits)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _layer_norm(x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, **how: Any) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=how.get("epsilon", 1e-5)) * scale
    return scaled if bias is None else scaled + bias


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **how: Any) -> Tensor:
    causal = bool(how.get("is_causal"))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=how.get("scale"))


def _along(values: Any, x: Tensor, axis: int) -> Any:
    """Shape a scale or a zero point, which is one number or one for each channel, to broadcast."""
    if values is None:
        return 0
    after = [1] * (x.ndim - 1 - axis % x.ndim) if values.numel() > 1 else None
    return values.to(x.device).float().reshape([] if after is None else [-1, *after])


def _quantise(x: Tensor, scale: Tensor, zero: Any = None, axis: int = 1, **_: Any) -> Tensor:
    limits = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    levels = (x / _along(scale, x, axis)).round() + _along(zero, x, axis)
    return levels.clamp(limits.min, limits.max)


def _dequantise(x: Tensor, scale: Any, zero: Any = None, *, axis: int = 1, **_: Any) -> Tensor:
    return _shifted(x, zero, axis) * _along(scale, x, axis)


def _shifted(x: Tensor, zero: Any, axis: int = 0) -> Tensor:
    return x.float() - _along(zero, x, axis)


def _quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp_max(0), x.detach().max().clamp_min(0)
    scale = ((high - low) / 255).clamp_min(1e-12)
    zero = (-low / scale).round().byte()
    return _quantise(x, scale, zero), scale, zero


def _quantised_conv(*given: Any, **options: Any) -> Tensor:
    bias = given[8] * given[1] * given[4] if len(given) > 8 else None
    output = _conv(_dequantise(*given[:3]), _dequantise(*given[3:6], axis=0), bias, **options)
    return _quantise(output, *given[6:8])


def _quantised_gemm(*given: Any, **options: Any) -> Tensor:
    bias = None if given[6] is None else given[6] * given[1] * given[4]
    weight = _dequantise(*given[3:6], axis=0 if options.get("transB") else 1)
    output = _gemm(_dequantise(*given[:3]), weight, bias, **options)
    return _quantise(output, *given[7:9]) if len(given) > 7 else output


def _quantised(function: Operator, inputs: int) -> Operator:
    """Each input comes with its scale and zero point, and those of the output come last."""

    def run(*given: Any, channels_last: int = 0, **options: Any) -> Tensor:
        floats = (_dequantise(*given[3 * at : 3 * at + 3], axis=-1) for at in range(inputs))
        return _quantise(function(*floats, **options), *given[3 * inputs :])

    return run


def _global_pool(function: Operator) -> Operator:
    return lambda x: function(x, dim=[*range(2, x.ndim)], keepdim=True)


def before_opset_13() -> dict[str, Operator]:
    """A softmax then ran over everything from its axis on."""

    def flat(function: Operator, x: Tensor, axis: int = 1) -> Tensor:
        return function(x.flatten(axis), -1).view_as(x)

    return {"Softmax": partial(flat, F.softmax), "LogSoftmax": partial(flat, F.log_softmax)}


SAME_NAME = "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid"
OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name.lower()) for name in SAME_NAME.split()},
    **{name: getattr(torch, name.lower()) for name in ("Sign", "Sin", "Sqrt", "Sub", "Tanh")},
    **{name: getattr(F, name.lower()) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    # Arithmetic and logic
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "IsNaN": torch.isnan,
    "Where": lambda mask, a, b: torch.where(mask.to(a.device), a, b),
    "Einsum": lambda *terms, equation: torch.einsum(equation, *terms),
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceProd": lambda x, *_, keepdims=1, **__: x.prod(0, bool(keepdims)),  # of a shape
    # Activations
    "Clip": _clip,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Selu": lambda x, **_: F.selu(x),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.where(x > 0, slope * x),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    # Layers
    "Conv": _conv,
    "Gemm": _gemm,
    "Attention": _attention,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _global_pool(torch.mean),
    "GlobalMaxPool": _global_pool(torch.amax),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "GroupNormalization": lambda x, scale, bias, num_groups, epsilon=1e-5, **_: F.group_norm(
        x, num_groups, scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "Dropout": lambda x, *_, **__: x,
    "Resize": _resize,
    # Shapes and constants
    "Identity": lambda x: x,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Constant": lambda **value: torch.as_tensor(*value.values()),
    "ConstantOfShape": lambda shape, value=0.0: (
        torch.as_tensor(value).squeeze().expand(_ints(shape))
    ),
    "Range": lambda *limits: torch.arange(*(limit.item() for limit in limits)),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze(_ints(axes)) if _ints(axes) else x.squeeze(),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Pad": _pad,
    # Integer layers
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "ConvInteger": lambda x, w, x0=None, w0=None, **options: _conv(
        _shifted(x, x0), _shifted(w, w0), **options
    ),
    "MatMulInteger": lambda a, b, a0=None, b0=None: _shifted(a, a0) @ _shifted(b, b0, -1),
    "QLinearConv": _quantised_conv,
    "QGemm": _quantised_gemm,
    "QLinearMatMul": _quantised(torch.matmul, 2),
    "QLinearAdd": _quantised(torch.add, 2),
    "QLinearMul": _quantised(torch.mul, 2),
    "QLinearSigmoid": _quantised(torch.sigmoid, 1),
    "QLinearAveragePool": _quantised(_average_pool, 1),
    "QLinearGlobalAveragePool": _quantised(_global_pool(torch.mean), 1),
}
