"""Turn each of PyTorch's operators into layers. Whatever is not here cannot be certified.

A function gets the operator and its arguments by name. An argument that depends on the images is a
`Layer`. The function returns the new layers in order, or None if it cannot take these arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.certification.activations import Activation, MaxPool, Normalisation, Relu
from unshaken.certification.layers import (
    Centring,
    Convolution,
    Dense,
    Layer,
    Rearrangement,
    Scale,
    Sum,
)


@dataclass(frozen=True)
class Call:
    """One call of an operator."""

    operator: Any
    arguments: dict[str, Any]
    values: Tensor
    """The first input that depends on the images, as it was in the traced pass."""
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def constant(self, value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=self.dtype, device=self.values.device)

    def per_channel(self, value: Any) -> Tensor:
        return self.constant(value).reshape(-1, *[1] * (len(self.shape) - 1))

    def again(self, values: Tensor, **changes: Any) -> Tensor:
        """Call the operator on another batch."""
        _, *others = self.arguments.items()
        return self.operator(values, **dict(others) | changes)

    @property
    def varying(self) -> list[str]:
        return [name for name, value in self.arguments.items() if isinstance(value, Layer)]


Layers = list[Layer] | None


def _convolution(call: Call) -> Layers:
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    if call.varying != ["input"]:
        return None
    bias = None if call["bias"] is None else call.per_channel(call["bias"])
    return [Convolution(call.constant(call["weight"]), tuple(call[n] for n in names), bias=bias)]


def _dense(call: Call) -> Layers:
    has_bias = "mat1" in call.arguments
    if call.varying != ["mat1" if has_bias else "self"] or {call["beta"], call["alpha"]} - {
        1,
        None,
    }:
        return None
    bias = call.constant(call["self"]) if has_bias else None
    return [Dense(call.constant(call["mat2"]), bias=bias)]


def _batch_norm(call: Call) -> Layers:
    if call.varying != ["input"]:
        return None
    mean, variance = call["running_mean"], call["running_var"]
    if call["training"]:  # the statistics of the traced batch, with their gradient
        axes = [0, *range(2, call.values.ndim)]
        mean = (values := call.constant(call.values)).mean(axes, keepdim=True)
        variance = (values - mean).square().mean(axes)
    weight, bias = (call.per_channel(each) for each in _weight_and_bias(call))
    factor = weight * (call.per_channel(variance) + (call["eps"] or call["epsilon"] or 0)).rsqrt()
    shift = factor * call.per_channel(mean)
    return [Scale(factor, shift.abs(), bias=bias - shift)]


def _layer_norm(call: Call) -> Layers:
    last = tuple(range(-len(call["normalized_shape"]), 0))
    if call.varying != ["input"] or len(last) > len(call.shape):
        return None
    weight, bias = map(call.constant, _weight_and_bias(call))
    return [Centring(last), Normalisation(last, call["eps"]), Scale(weight, bias=bias)]


def _weight_and_bias(call: Call) -> tuple[Any, Any]:
    weight, bias = call["weight"], call["bias"]
    return 1 if weight is None else weight, 0 if bias is None else bias


def _add(sign: int, call: Call) -> Layers:
    factor = sign * call["alpha"]
    if len(call.varying) == 2:
        same_rank = len(call["self"].shape) == len(call["other"].shape)
        return [Sum(factor)] if same_rank else None
    if call.varying == ["self"]:
        return _scale(call, 1, factor * call.constant(call["other"]))
    return _scale(call, factor, call.constant(call["self"]))


def _multiply(call: Call) -> Layers:
    if len(call.varying) > 1:
        return None
    return _scale(call, call["other" if call.varying == ["self"] else "self"])


def _divide(call: Call) -> Layers:
    if call.varying != ["self"] or call["rounding_mode"]:
        return None
    return _scale(call, 1 / call.constant(call["other"]))


def _scale(call: Call, factor: Any, bias: Tensor | None = None) -> Layers:
    constants = [call.constant(factor), *([] if bias is None else [bias])]
    per_image = any(each.ndim > len(call.shape) and len(each) > 1 for each in constants)
    if per_image or call.values.ndim != len(call.shape) + 1:
        return None
    return [Scale(constants[0], bias=bias)]


def _reshape(call: Call) -> Layers:
    return [Rearrangement(lambda values: values.reshape(len(values), *call.shape))]


def _along(call: Call, **kind: Any) -> Layers:
    """For operators that work on any dimension but the images' own."""
    named = call["dim"] if "dim" in call.arguments else call["dims"]
    axes = [axis % call.values.ndim for axis in ([named] if type(named) is int else named or [0])]
    is_permutation = len(axes) == call.values.ndim > 1 and "dims" in call.arguments
    if "permute" in str(call.operator) and is_permutation:
        return None if axes[0] else [Rearrangement(call.again)]
    if "slice" in str(call.operator) and axes == [0] and call["step"] == 1:
        return _reshape(call)  # of every image, since their number has not changed
    return None if 0 in axes else [Rearrangement(call.again, **kind)]


def _restride(call: Call) -> Layers:
    """Pooling in channels-last ends with this, which changes no value's place."""
    unmoved = tuple(call["size"]) == call.values.shape and max(call.shape[1:], default=1) == 1
    in_place = call.operator is torch.ops.aten.as_strided_.default and not call["storage_offset"]
    return (
        _reshape(call)
        if unmoved and in_place and call["stride"][:2] == [call.shape[0], 1]
        else None
    )


def _expand(call: Call) -> Layers:
    if call.values.ndim != len(call.shape) + 1:
        return None
    return [Rearrangement(lambda values: values.expand(-1, *call.shape), repeats=True)]


def _transpose(call: Call) -> Layers:
    moves_images = any(call[name] % call.values.ndim == 0 for name in ("dim0", "dim1"))
    return None if moves_images else [Rearrangement(call.again)]


def _concatenate(call: Call) -> Layers:
    axis = call["dim"] % call.values.ndim
    if not axis or not all(isinstance(each, Layer) for each in call["tensors"]):
        return None
    return [Rearrangement(lambda *parts: torch.cat(parts, axis), repeats=True)]


def _pad(call: Call) -> Layers:
    if len(call["pad"]) > 2 * len(call.shape):
        return None
    zeros = call.constant(torch.zeros(1, *call.values.shape[1:]))
    return [Rearrangement(partial(call.again, value=0), bias=call.again(zeros))]


def _spatial(call: Call, **kind: Any) -> Layers:
    return [Rearrangement(call.again, **kind)] if call.values.ndim == 4 else None


def _max_pool(call: Call) -> Layers:
    names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
    return [MaxPool(tuple(call[name] for name in names))] if call.values.ndim == 4 else None


def _clamp(call: Call) -> Layers:
    low, high = (call.arguments.get(name, call[f"{name}_val"]) for name in ("min", "max"))
    if any(isinstance(limit, Tensor | Layer) for limit in (low, high)):
        return None
    kinks = tuple(limit for limit in (low, high) if limit is not None)
    return [Activation(partial(torch.clamp, min=low, max=high), kinks)]


def _leaky(call: Call) -> Layers:
    slope = call["negative_slope"]
    return [Activation(partial(F.leaky_relu, negative_slope=slope), (0,))] if slope >= 0 else None


def _elu(call: Call) -> Layers:
    alpha, scale, rate = call["alpha"], call["scale"], call["input_scale"]
    if min(alpha, scale, rate) < 0:
        return None
    function = partial(torch.ops.aten.elu, alpha=alpha, scale=scale, input_scale=rate)
    return [Activation(function, (0,), alpha * scale * rate**2)]


def _softplus(call: Call) -> Layers:
    if call["beta"] <= 0 or call["threshold"] < 20:  # it jumps at the threshold
        return None
    return [Activation(partial(F.softplus, beta=call["beta"], threshold=40), (), call["beta"] / 4)]


def _gelu(call: Call) -> Layers:
    function = partial(F.gelu, approximate=call["approximate"])
    return [Activation(function, (), 0.81, (-0.7521, -0.1701))]


def _fixed(*description: Any) -> Callable[[Call], Layers]:
    return lambda _: [Activation(*description)]


RESHAPING = "view unsafe_view reshape reshape_alias squeeze unsqueeze clone detach alias to_copy"
BATCH_NORMS = (
    *("native_batch_norm", "native_batch_norm_legit", "native_batch_norm_legit_no_training"),
    *("cudnn_batch_norm", "batch_norm_no_update", "batch_norm_with_update"),
)
OPERATORS: dict[str, Callable[[Call], Layers]] = {
    "convolution": _convolution,
    **dict.fromkeys(("addmm", "mm"), _dense),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    "native_layer_norm": _layer_norm,
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda call: (
        _scale(call, -call["alpha"], call.constant(call["other"]))
        if call.varying == ["self"]
        else None
    ),
    "neg": lambda call: _scale(call, -1),
    "mul": _multiply,
    "div": _divide,
    **dict.fromkeys(RESHAPING.split(), _reshape),
    **dict.fromkeys(("permute", "slice", "select", "flip"), _along),
    **dict.fromkeys(("mean", "sum"), partial(_along, averages=True)),
    "transpose": _transpose,
    "as_strided": _restride,
    "expand": _expand,
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    **dict.fromkeys(("reflection_pad2d", "replication_pad2d"), partial(_spatial, repeats=True)),
    **dict.fromkeys(("avg_pool2d", "adaptive_avg_pool2d"), partial(_spatial, averages=True)),
    "max_pool2d_with_indices": _max_pool,
    "relu": lambda _: [Relu()],
    "leaky_relu": _leaky,
    **dict.fromkeys(("hardtanh", "clamp", "clamp_min", "clamp_max"), _clamp),
    "elu": _elu,
    "softplus": _softplus,
    "gelu": _gelu,
    "sigmoid": _fixed(torch.sigmoid, (), 0.1),
    "tanh": _fixed(torch.tanh, (), 0.77),
    "silu": _fixed(F.silu, (), 0.5, (-1.2785, -0.2785)),
    "mish": _fixed(F.mish, (), 0.65, (-1.1924, -0.3089)),
    "hardsigmoid": _fixed(F.hardsigmoid, (-3, 3)),
    "hardswish": _fixed(F.hardswish, (-3, 3), 1 / 3, (-1.5, -0.375)),
}
