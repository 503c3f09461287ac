"""Read pickles and PyTorch checkpoints without running any code that they name.

Tensors and plain containers are rebuilt. Every other class or function becomes an `Inert`
stand-in, which only remembers what it was given.
"""

import io
import pickle
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import IO, Any, Self

import numpy as np
import torch


class Inert(dict[Any, Any]):
    """Stands for an object of any class. It holds the object's items and attributes."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: Any, **_: Any) -> None:
        for argument in arguments:  # as a subclass of dict takes its items
            self.update(argument if isinstance(argument, dict) else {})

    def __setstate__(self, state: Any) -> None:
        self.state = state
        for part in state if isinstance(state, tuple) else [state]:  # attributes, and slots
            self.update(part if type(part) is dict else {})

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    def extend(self, items: Iterable[Any]) -> None:
        self.update(enumerate(items, len(self)))

    add = append
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def _first(value: Any, *_: Any) -> Any:
    return value


STORAGE = ("storage", b"storage")
REBUILT: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, before protocol 3
    **dict.fromkeys(("__builtin__.bytes", "builtins.bytes"), lambda: b""),
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": lambda *given: torch._utils._rebuild_tensor(*given[:4]),
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, given, __: rebuild(*given),
    "torch.storage._load_from_bytes": lambda content: load_checkpoint(io.BytesIO(content)),
}


class _Unpickler(pickle.Unpickler):
    def load(self) -> Any:
        if storage := getattr(self, "persistent_load", None):
            # An old file also has its modules' source, which PyTorch may write out as a patch.
            self.persistent_load = lambda key: storage(key) if key[0] in STORAGE else key[1]  # type: ignore[method-assign]
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        if rebuild := REBUILT.get(f"{module}.{name}"):
            return lambda *given: rebuild(*given)  # a pickle can set attributes on what it gets
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Inert", (Inert,), {"name": name})


def load_pickle(file: IO[bytes], **_: Any) -> Any:
    return _Unpickler(file, encoding="latin1").load()  # the encoding keeps Python 2's bytes


def load_checkpoint(file: IO[bytes]) -> Any:
    """Read what `torch.save` or `torch.jit.save` wrote."""
    if tarfile.is_tarfile(file):  # PyTorch would unpack it
        raise pickle.UnpicklingError("it is a tar archive")
    restricted = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=load_pickle)
    with warnings.catch_warnings(action="ignore"):
        return torch.load(
            _without_code(file),
            "cpu",
            pickle_module=restricted,
            weights_only=False,
            encoding="latin1",
        )


def as_array(value: Any) -> np.ndarray | None:
    """Rebuild a NumPy array, or one number, from its stand-in."""
    order: Any
    match value:
        case Inert(name="_reconstruct", state=(*_, shape, Inert() as kind, by_column, content)):
            order = "F" if by_column else "C"
        case Inert(name="_frombuffer", arguments=(content, Inert() as kind, shape, order, *_)):
            pass
        case Inert(name="scalar", arguments=(Inert() as kind, content)):
            shape, order = (), "C"
        case _:
            return None
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    if dtype.kind not in "biuf":
        return None
    raw = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(raw, dtype).reshape(shape, order=order)


def _without_code(file: IO[bytes]) -> IO[bytes]:
    """TorchScript is a checkpoint with more files, which would make PyTorch compile and run it."""
    file.seek(0)
    if file.read(2) == b"PK":
        archive = zipfile.ZipFile(file)
        kept = [name for name in archive.namelist() if not name.lower().endswith("constants.pkl")]
        if len(kept) < len(archive.namelist()):
            with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
                for name in kept:
                    copy.writestr(name, archive.read(name))
    file.seek(0)
    return file
