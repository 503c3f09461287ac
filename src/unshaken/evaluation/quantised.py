"""Give a quantised model a gradient, by repeating each of its passes in floating point."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from unshaken.runtime.hardware import call_model
from unshaken.runtime.operators import OperatorMode, operator_name, tensors_in

CONVERSIONS = "quantize_per_", "dequantize"

# The float form of each integer operator. Its scale and zero point come last, and are left out.
FLOAT_FORMS: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, *_: a + b,
    "mul": lambda a, b, *_: a * b,
    "matmul": lambda a, b, *_: a @ b,
    "cat": lambda parts, dim, *_: torch.cat(parts, dim),
    "batch_norm": lambda x, w, b, mean, var, eps, *_: F.batch_norm(x, mean, var, w, b, eps=eps),
    "layer_norm": lambda x, shape, w, b, eps, *_: F.layer_norm(x, shape, w, b, eps),
    "group_norm": lambda x, groups, w, b, eps, *_: F.group_norm(x, groups, w, b, eps),
    "instance_norm": lambda x, w, b, eps, *_: F.instance_norm(x, weight=w, bias=b, eps=eps),
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "leaky_relu": lambda x, slope, *_: F.leaky_relu(x, slope),
    "prelu": lambda x, weight, *_: F.prelu(x, weight),
    "relu6": lambda x, *_: F.relu6(x),
    "hardswish": lambda x, *_: F.hardswish(x),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "elu": lambda x, *_: F.elu(x),
    "max_pool": F.max_pool2d,
    "dropout": lambda x, *_: x,
}


class _Call(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    exact: Tensor | None
    """The result's values, if an integer operator or a conversion made them."""

    @property
    def is_integer(self) -> bool:
        names = getattr(self.operator, "namespace", ""), self.operator.__name__
        return any(name.startswith("quantized") for name in names)


class _Recorder(OperatorMode):
    """Records the operators that the images pass through."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._reached = {id(images)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if any(id(tensor) in self._reached for tensor in tensors_in(args)):
            self._reached.update(map(id, tensors_in([result])))
            call = _Call(func, args, kwargs, result, None)
            if isinstance(result, Tensor) and result.is_quantized:
                call = call._replace(exact=result.dequantize())
            elif call.is_integer and isinstance(result, Tensor) and result.is_floating_point():
                call = call._replace(exact=result.clone())
            self.calls.append(call)
        return result


def _recorded(model: nn.Module, images: Tensor) -> tuple[Tensor, list[_Call]]:
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        (recorder := _Recorder(images)).watching(),
    ):
        return call_model(model, images), recorder.calls


def is_quantised(model: nn.Module, images: Tensor) -> bool:
    return any(
        call.is_integer or call.exact is not None for call in _recorded(model, images.clone())[1]
    )


class Dequantised(nn.Module):
    """Computes the model's own values at every layer, with the gradient of a float layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._unpacked: dict[int, tuple[Tensor, Tensor | None]] = {}

    def forward(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return self.model(images)
        output, calls = _recorded(self.model, given := images.detach().clone())
        floats = {id(given): images}

        def as_float(tensor: Tensor) -> Tensor:
            return floats.get(id(tensor), tensor.dequantize() if tensor.is_quantized else tensor)

        for call in calls:
            if any(id(tensor) in floats for tensor in tensors_in(call.args)):
                result = self._in_floats(call, tree_map_only(Tensor, as_float, call.args))
                if call.exact is not None:
                    result = _saturated(result, call.result)
                    result = result + (call.exact - result.detach())
                pairs = zip(tensors_in([call.result]), tensors_in([result]), strict=False)
                floats |= {id(real): twin for real, twin in pairs if twin.requires_grad}
        return as_float(output)

    def _in_floats(self, call: _Call, args: Any) -> Any:
        """Raise for an operator without a float form, since a partial gradient would mislead."""
        name, overwrites = operator_name(call.operator)
        if name.startswith(CONVERSIONS):
            return args[0]
        if name in ("view", "unsafe_view"):  # integer layers give their results other strides
            return args[0].reshape(args[1])
        if not call.is_integer:
            first = args[0].clone() if overwrites else args[0]
            return call.operator(first, *args[1:], **call.kwargs)
        kind = re.sub(r"^quantized_|[123]d|(?<!leaky)_relu|_dynamic|_fp16|_scalar", "", name)
        if kind == "linear":
            result = F.linear(args[0], *self._weights(args[1]))
        elif kind in ("conv", "conv_transpose"):
            result = self._convolution(args[0], args[1])
        elif kind == "conv_add":
            result = self._convolution(args[0], args[2]) + args[1]
        elif kind in FLOAT_FORMS and (kind != "max_pool" or "2d" in name):
            result = FLOAT_FORMS[kind](*args)
        else:
            raise NotImplementedError(name)
        return result.relu() if "_relu" in name and "leaky" not in name else result

    def _convolution(self, features: Tensor, packed: Any) -> Tensor:
        weight, bias = self._weights(packed)
        if features.ndim < weight.ndim:  # a 1-D kernel is packed as a 2-D one
            return self._convolution(features.unsqueeze(2), packed).squeeze(2)
        geometry = packed.stride(), packed.padding(), packed.dilation(), packed.transpose()
        rest = packed.output_padding(), packed.groups()
        return torch.convolution(features, weight, bias, *geometry, *rest)

    def _weights(self, packed: Any) -> tuple[Tensor, Tensor | None]:
        if (key := hash(packed)) not in self._unpacked:  # its address; it cannot be compared
            weight, bias = packed.unpack()
            self._unpacked[key] = weight.dequantize(), bias if bias is None else bias.detach()
        return self._unpacked[key]


def _saturated(values: Tensor, like: Tensor) -> Tensor:
    """Clamp to the range that the integers can hold, which often serves as the activation."""
    if not like.is_quantized:
        return values
    limits, scale, zero = torch.iinfo(like.dtype), like.q_scale(), like.q_zero_point()
    return values.clamp((limits.min - zero - 0.5) * scale, (limits.max - zero + 0.5) * scale)
