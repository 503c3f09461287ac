"""Save and restore the state of a user's object, declared or not, without pickling it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unshaken.methods.hooks import State
from unshaken.runtime import load_state

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
# Those of modules and optimisers, of PyTorch's and NumPy's generators, and of Python's.
ACCESSORS = {"state_dict": "load_state_dict", "get_state": "set_state", "getstate": "setstate"}
MODULE_INTERNALS = vars(nn.Module()).keys()


def state_of(owner: Any) -> State:
    """Raises `TypeError` if the object's own `state_dict` holds what cannot be saved."""
    attributes = {}
    for path, value in _attributes(owner):
        accessors = _accessors(value)
        with suppress(TypeError):  # a function, a file or the like, which is no state
            attributes[path] = _encoded(accessors[0]() if accessors else value)
    return {"declared": _encoded(getattr(owner, "state_dict", dict)()), "attributes": attributes}


def restore(owner: Any, state: State, device: torch.device) -> None:
    for path, value in state["attributes"].items():
        inner, _, name = path.rpartition(".")
        holder = owner.get_submodule(inner) if inner else owner
        if accessors := _accessors(getattr(holder, name, None)):
            accessors[1](_decoded(value, torch.device("cpu")))
        else:
            _restore_attribute(holder, name, _decoded(value, device))
    declared = _decoded(state["declared"], device)
    if isinstance(owner, nn.Module):
        _reshape_buffers(owner, declared)
    if hasattr(owner, "load_state_dict"):
        load_state(owner, declared)


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    """What a `state_dict` leaves out, in the object and in the user's own modules inside it."""
    for prefix, holder in owner.named_modules() if isinstance(owner, nn.Module) else [("", owner)]:
        values = dict(getattr(holder, "__dict__", {}))
        values |= {k: getattr(holder, k) for k in values.get("_non_persistent_buffers_set", ())}
        if not type(holder).__module__.startswith("torch."):
            for name in sorted(values.keys() - MODULE_INTERNALS):
                yield f"{prefix}.{name}".removeprefix("."), values[name]


def _accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    for getter, setter in ACCESSORS.items():
        if hasattr(type(value), getter) and hasattr(type(value), setter):
            return getattr(value, getter), getattr(value, setter)
    return None


def _restore_attribute(owner: Any, name: str, saved: Any) -> None:
    """A defaultdict keeps its factory, a deque its bound, and a tensor its device."""
    current = getattr(owner, name, None)
    if isinstance(current, dict) and isinstance(saved, dict):
        current.clear()
        current.update(saved)
    elif isinstance(current, deque):
        setattr(owner, name, deque(saved, current.maxlen))
    elif isinstance(current, Tensor) and isinstance(saved, Tensor):
        current.data = saved.to(current.device)
    else:
        setattr(owner, name, saved)


def _reshape_buffers(module: nn.Module, state: State) -> None:
    """A buffer may start as None or empty, and get its shape from the first batch."""
    for key, saved in state.items():
        path, _, name = key.rpartition(".")
        with suppress(AttributeError):
            layer = module.get_submodule(path)
            if name in layer._buffers and getattr(layer._buffers[name], "shape", 0) != saved.shape:
                setattr(layer, name, torch.empty_like(saved))


def _encoded(value: Any) -> Any:
    """In a form that JSON keeps, with the types of containers and of their keys."""
    if isinstance(value, np.ndarray | np.generic):
        return {"array": torch.from_numpy(np.array(value))}
    if isinstance(value, dict):
        return {"dict": [[_encoded(key), _encoded(each)] for key, each in value.items()]}
    for kind, container in CONTAINERS.items():
        if type(value) is container:
            return {kind: [*map(_encoded, value)]}
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(f"a {type(value).__name__}, which cannot be saved")


def _decoded(value: Any, device: torch.device) -> Any:
    if not isinstance(value, dict):
        return value.to(device) if isinstance(value, Tensor) else value
    ((kind, content),) = value.items()
    if kind == "array":
        return content.numpy()[()]
    if kind == "dict":
        return {_decoded(key, device): _decoded(each, device) for key, each in content}
    return CONTAINERS[kind](_decoded(each, device) for each in content)
