"""A blurred (smoothed) gradient, which gets attacks past the kinks and flats of activations.

The forward pass stays exact, and each activation passes back its mean slope over an interval. A
unit that is off, but that the budget could turn on, then shows in the gradient. An activation is
any chain of elementwise operators on one tensor, so it may be written by hand or in TorchScript.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks.gradient import Model
from unshaken.runtime.operators import OperatorMode, operator_name, tensors_in
from unshaken.threats import Region

WIDTH = 8.0  # times the budget per pixel; anything from 5 to 15 does as well
NARROWEST = 8  # the least width of an interval, in machine epsilons

# A chain is an activation if it has one of these, or if it tames an exponential.
BENDING = {
    *("relu", "leaky_relu", "prelu_kernel", "hardtanh", "hardswish", "hardsigmoid", "threshold"),
    *("elu", "celu", "gelu", "silu", "mish", "softplus", "log_sigmoid_forward", "softshrink"),
    *("tanh", "sigmoid", "erf", "erfc", "atan", "abs", "logaddexp"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "gt", "ge", "lt", "le"),
}
EXPONENTIAL = {"exp", "expm1"}
TAMING = {"reciprocal", "div", "log", "log1p", "pow"}
ELEMENTWISE = {
    *BENDING | EXPONENTIAL | TAMING,
    *("add", "sub", "rsub", "mul", "neg", "where", "masked_fill", "clone", "to_copy"),
    *("bitwise_and", "bitwise_or", "bitwise_not"),
}
IGNORED = {"detach", "zeros_like", "ones_like", "full_like", "new_zeros"}  # these pass no gradient


def fading_widths(region: Region, steps: int, strength: float, sparse: bool = False) -> list[float]:
    """Return a width for each step of an attack. They decay to zero.

    With `sparse`, they suit a change that spends the budget on a few pixels, as L2 allows.
    """
    budget = region.threat.per_pixel(1 if sparse else region.centre[0].numel())
    per_pixel = min(0.3, float(budget.mean()) if isinstance(budget, Tensor) else budget)
    return [strength * WIDTH * per_pixel * (1 - step / steps) ** 2 for step in range(steps)]


def blurred(model: Model, width: float) -> Model:
    """`width` is half the interval, as a multiple of the mean size of an activation's input."""

    def run(points: Tensor) -> Tensor:
        with (blur := _Blur(width)).watching():
            logits = model(points)
        blur.end_chain(logits)
        return logits

    return run if width else model


class _Source:
    """The tensor that a chain starts from."""

    def __init__(self, tensor: Tensor, overwritten: bool) -> None:
        self.values = tensor
        # Overwriting a view takes it out of the graph, and leaves its base there.
        owner = tensor._base if overwritten and tensor._base is not None else tensor
        self.node, self.position = owner.grad_fn, owner.output_nr
        self.reachable = owner is tensor or (
            owner.numel() == tensor.numel() and owner.is_contiguous() and tensor.is_contiguous()
        )


@dataclass(frozen=True)
class _Chain:
    """A tensor, as an elementwise function of its source."""

    source: _Source
    function: Callable[[Tensor], Tensor] = lambda values: values
    operators: tuple[str, ...] = ()
    is_activation: bool = False


class _Blur(OperatorMode):
    """Follows each chain until another kind of operator reads it, and then replaces its slope."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width
        self._chains: dict[int, tuple[Tensor, _Chain]] = {}  # holding a tensor reserves its id

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, overwrites), kwargs = operator_name(func), kwargs or {}
        chain = self._extended(func, args, kwargs) if name in ELEMENTWISE else None
        if chain is None:
            for tensor in tensors_in(args) if self._chains and name not in IGNORED else ():
                self.end_chain(tensor)
            return func(*args, **kwargs)
        if overwrites and args[0] is chain.source.values:
            chain.source.values = args[0].clone()
        result = func(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        self._chains[id(output)] = output, chain
        return result

    def _extended(self, func: Any, args: Any, kwargs: dict[str, Any]) -> _Chain | None:
        """Return the chain of this operator's result, if it is a function of a single source."""
        name, overwrites = operator_name(func)
        largest = max((tensor.numel() for tensor in tensors_in(args)), default=0)
        varying = {at: arg for at, arg in enumerate(args) if self._varies(arg, largest)}
        inputs = {
            at: self._chain(arg, overwrites and arg is args[0]) for at, arg in varying.items()
        }
        sources = {chain.source for chain in inputs.values()}
        is_real = kwargs.get("dtype", torch.float32).is_floating_point and not any(
            arg.is_complex() if isinstance(arg, Tensor) else isinstance(arg, complex)
            for arg in args
        )
        if len(sources) != 1 or not is_real or kwargs.get("rounding_mode") or "out" in kwargs:
            return None
        constants = [None if at in inputs else arg for at, arg in enumerate(args)]

        def function(values: Tensor) -> Tensor:
            given = [
                inputs[at].function(values) if at in inputs else _as_precise(arg, values)
                for at, arg in enumerate(constants)
            ]
            result = func(given[0].clone() if overwrites else given[0], *given[1:], **kwargs)
            return result[0] if isinstance(result, tuple) else result

        before = tuple(each for chain in inputs.values() for each in chain.operators)
        tames = name in TAMING and max(inputs) == len(args) - 1 and EXPONENTIAL & {*before}
        bends = name in BENDING or tames or any(chain.is_activation for chain in inputs.values())
        return _Chain(sources.pop(), function, (*dict.fromkeys(before), name), bool(bends))

    def _varies(self, arg: Any, largest: int) -> bool:
        """Tell a batch of features from a constant, such as a learned slope for each channel."""
        if not isinstance(arg, Tensor) or arg.ndim < 2:
            return False
        is_batch = arg.numel() == largest or len(arg) > 1
        return id(arg) in self._chains or (arg.grad_fn is not None and is_batch)

    def _chain(self, tensor: Tensor, overwritten: bool) -> _Chain:
        if id(tensor) not in self._chains:
            self._chains[id(tensor)] = tensor, _Chain(_Source(tensor, overwritten))
        return self._chains[id(tensor)][1]

    def end_chain(self, output: Tensor) -> None:
        _, chain = self._chains.pop(id(output), (None, None))
        if chain is None:
            return
        source = chain.source
        self._chains.pop(id(source.values), None)
        intact = source.reachable and output.shape == source.values.shape
        if chain.is_activation and output.grad_fn is not None and intact:
            with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
                _bypass(output, source, _mean_slope(chain, self.width))


def _as_precise(constant: Any, values: Tensor) -> Any:
    is_float = isinstance(constant, Tensor) and constant.is_floating_point()
    return constant.to(values.dtype) if is_float else constant


def _mean_slope(chain: _Chain, width: float) -> Tensor:
    at = chain.source.values
    size = at.abs().mean(tuple(range(1, at.ndim)), keepdim=True)
    if chain.operators == ("relu",):  # in closed form: the share that lies above zero
        return F.hardsigmoid(at / _above_zero(size * (width / 3)), inplace=True)
    # Over a narrow interval, the rise would be mostly rounding error.
    coarse = width < NARROWEST * torch.finfo(at.dtype).eps
    centre = at.to(torch.promote_types(at.dtype, torch.float32)) if coarse else at
    half = _above_zero(size * max(width, NARROWEST * torch.finfo(centre.dtype).eps))
    rise = chain.function(centre + half).sub_(chain.function(centre - half))
    return rise.div_(2 * half).nan_to_num_(0, 0, 0).to(at.dtype)


def _above_zero(sizes: Tensor) -> Tensor:
    return sizes.clamp_min_(torch.finfo(sizes.dtype).tiny)


def _bypass(output: Tensor, source: _Source, slope: Tensor) -> None:
    """Send the output's gradient, times `slope`, straight to the source. The chain gets zeros."""
    leaves_at, arrives_at, carried = output.output_nr, source.position, list[Tensor]()

    def take(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (gradient := gradients[leaves_at]) is None:
            return None
        carried.append(gradient.to(slope.dtype) * slope)
        return _replaced(gradients, leaves_at, gradient.new_zeros(()).expand_as(gradient))

    def give(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not carried or (gradient := gradients[arrives_at]) is None:
            return None
        return _replaced(gradients, arrives_at, carried.pop().reshape_as(gradient).add_(gradient))

    assert output.grad_fn is not None and source.node is not None
    output.grad_fn.register_prehook(take)
    source.node.register_prehook(give)


def _replaced(values: tuple[Any, ...], at: int, value: Tensor) -> tuple[Any, ...]:
    return *values[:at], value, *values[at + 1 :]
