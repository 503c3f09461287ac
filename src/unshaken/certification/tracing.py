"""Record the layers that a forward pass goes through, also inside TorchScript and exports."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unshaken.certification.layers import Layer, Rearrangement
from unshaken.certification.operators import OPERATORS, RESHAPING, Call
from unshaken.errors import InputError
from unshaken.runtime.operators import OperatorMode, operator_name, tensors_in

UNSEEN = ("numpy", "tolist", "__array__", "__dlpack__")
RANKING = ("softmax", "log_softmax")  # at the very end, these keep the order of the classes


@dataclass(frozen=True)
class Graph:
    """A network's layers in the order of their calls, from the images to the logits."""

    layers: list[Layer]
    squashed_by: str | None = None
    """The model returns the softmax or log_softmax of the logits, or the sigmoid of one."""


@dataclass(frozen=True)
class _Record:
    """One call on values that depend on the images."""

    operator: Any
    arguments: dict[str, Any]
    """Those that depend on the images are the records that made them."""
    output: Tensor
    place: str

    @property
    def name(self) -> str:
        return operator_name(self.operator)[0] if self.operator else "input"

    @property
    def inputs(self) -> list["_Record"]:
        groups = (v if isinstance(v, list) else [v] for v in self.arguments.values())
        return [each for group in groups for each in group if isinstance(each, _Record)]


class Tracer(OperatorMode):
    """Follows `images` through a pass. Layers are built afterwards, when weights have gradients."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self._model, self._places = model, ["the model"]
        self._records = [_Record(None, {}, images, "")]
        self._latest = {id(images): self._records[0]}
        self._overwritten, self._constants = set[int](), set[int]()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        def enter(layer: nn.Module, _: Any) -> None:
            self._places.append(f"{names[layer] or 'the model'} ({type(layer).__name__})")

        def leave(*_: Any) -> None:
            self._places.pop()

        names = {layer: name for name, layer in self._model.named_modules()}
        with ExitStack() as stack:
            for layer in names:
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(enter))
                    stack.enter_context(layer.register_forward_hook(leave))
            with self.watching(), _Reading(self):
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, (name, in_place) = func(*args, **(kwargs or {})), operator_name(func)
        given = [*tensors_in([*args, *(kwargs or {}).values()])]
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            raise _refusal(self._places[-1], f"draws random numbers ({name})")
        if any(id(tensor) in self._overwritten for tensor in given):
            raise _refusal(self._places[-1], "reads values that were overwritten through a view")
        if in_place and self._is_constant(args[0]):
            raise _refusal(self._places[-1], "changes a constant after it has used it")
        if not any(id(tensor) in self._latest for tensor in given):
            return result
        output = result[0] if isinstance(result, tuple | list) else result
        is_known = (name in OPERATORS or name in RANKING) and not (in_place and "squeeze" in name)
        if not is_known or (in_place and id(args[0]) not in self._latest):
            raise _refusal(self._places[-1], f"uses the operator {name}")
        record = _Record(func, self._by_name(func, args, kwargs or {}), output, self._places[-1])
        if in_place and name != "as_strided":
            self._overwritten |= self._views_of(output)
        self._constants |= {_memory(each) for each in given if id(each) not in self._latest}
        self._records.append(record)
        self._latest[id(output)] = record
        return result

    def note_reading(self, tensor: Tensor) -> None:
        if id(tensor) in self._latest:
            raise _refusal(self._places[-1], "reads or sets values outside PyTorch's operators")

    def graph(self, output: Tensor, dtype: torch.dtype, exact: bool = True) -> Graph:
        """With `exact`, refuse whatever the bounds on rounding errors do not cover."""
        if (last := self._latest.get(id(output))) is None:
            raise _refusal("the model", "computes its output outside PyTorch's operators")
        if id(output) in self._overwritten:
            raise _refusal("the model", "returns values that were overwritten through a view")
        last, squashed_by = _before_squashing(last)
        records, count = self._records[: self._position(last) + 1], len(self._records[0].output)
        made: dict[int, Layer] = {}
        layers: list[Layer] = []
        for record in records:
            output, shape = record.output, tuple(record.output.shape[1:])
            if exact and output.dtype not in (torch.float32, torch.float64):
                raise _refusal(record.place, f"computes in {output.dtype}")
            mixes = output.shape[:1] != (count,) or (exact and record.arguments.get("training"))
            if mixes or (new := _layers_of(record, made, dtype)) is None:
                how = "across the images of a batch" if mixes else "in a way that has no bounds"
                raise _refusal(record.place, f"uses the operator {record.name} {how}")
            inputs = [made[id(each)] for each in record.inputs]
            for layer in new:
                layer.inputs, layer.shape, inputs = inputs, shape, [layer]
            layers += new
            made[id(record)] = layers[-1]
        if (classes := last.output[0].numel()) == 1 or last.output.ndim != 2:
            layers.append(_as_logits(layers[-1], classes))
        return Graph(layers, squashed_by)

    def _by_name(self, func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        def traced(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(traced, value)]
            return self._latest.get(id(value), value) if isinstance(value, Tensor) else value

        schema = func._schema.arguments
        values = {each.name: each.default_value for each in schema}
        values |= dict(zip(values, args, strict=False)) | kwargs
        return {name: traced(value) for name, value in values.items()}

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, Tensor) and _memory(value) in self._constants

    def _views_of(self, tensor: Tensor) -> set[int]:
        others = (record.output for record in self._records if record.output is not tensor)
        return {id(other) for other in others if _memory(other) == _memory(tensor)}

    def _position(self, record: _Record) -> int:
        return next(at for at, each in enumerate(self._records) if each is record)


class _Reading(TorchFunctionMode):
    """Whatever leaves PyTorch would come back as a constant, and these calls use no operator."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in UNSEEN or func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._tracer.note_reading(args[0])
        return func(*args, **(kwargs or {}))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refusal(place: str, cause: str) -> InputError:
    return InputError(
        f"Cannot bound this model: {place} {cause}. Bounds take linear layers, convolutions, "
        "BatchNorm, LayerNorm, pooling, sums, reshapes and the usual activations. Any other model "
        "can be certified under l2 with smoothing."
    )


def _before_squashing(last: _Record) -> tuple[_Record, str | None]:
    """Return the logits behind any final softmax or single sigmoid, and that function's name."""
    record = last
    while record.name in RESHAPING.split():
        record = record.inputs[0]
    classes, axis = record.output[0].numel(), record.arguments.get("dim", 0) % record.output.ndim
    over_classes = record.name in RANKING and axis and record.output.shape[axis] == classes
    if over_classes or (record.name == "sigmoid" and classes == 1):
        return record.inputs[0], record.name
    return last, None


def _layers_of(record: _Record, made: dict[int, Layer], dtype: torch.dtype) -> list[Layer] | None:
    def as_layer(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(as_layer, value)]
        return made[id(value)] if isinstance(value, _Record) else value

    if record.operator is None:
        return [Layer()]
    arguments = {name: as_layer(value) for name, value in record.arguments.items()}
    shape = tuple(record.output.shape[1:])
    call = Call(record.operator, arguments, record.inputs[0].output, shape, dtype)
    return OPERATORS[record.name](call) if record.name in OPERATORS else None


def _as_logits(last: Layer, classes: int) -> Layer:
    """A single logit z stands for the pair (0, z)."""

    def flat(values: Tensor) -> Tensor:
        return nn.functional.pad(values.reshape(len(values), -1), (int(classes == 1), 0))

    return Rearrangement(flat, inputs=[last], shape=(max(2, classes),))
