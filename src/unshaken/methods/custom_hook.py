"""Run the hooks of a user's object, train its parameters, and save its state."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from unshaken.errors import InputError
from unshaken.methods.hooks import Context, History, Hook, State
from unshaken.methods.step import Step

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


class UserHook(Hook):
    """Passes each call on to the user's object, if that has a method of the same name."""

    def __init__(self, name: str, owner: Any, context: Context) -> None:
        self.owner, self._name, self._world = owner, name, context.world
        self._like = next(context.network.module.parameters())
        self._call("before_run", context)
        if isinstance(owner, nn.Module):
            if any(map(nn.parameter.is_lazy, owner.parameters())):
                raise InputError(f"{name} has lazy layers. Give them their sizes in `before_run`.")
            owner.to(self._like.device, torch.promote_types(self._like.dtype, torch.float32))

    def before_epoch(self, history: History) -> None:
        self._call("before_epoch", history)

    def before_step(self, step: Step) -> None:
        self._call("before_step", step)

    def before_attack(self, step: Step) -> None:
        self._call("before_attack", step)

    def after_attack(self, step: Step) -> None:
        self._call("after_attack", step)

    def around_loss(self, step: Step) -> AbstractContextManager[object]:
        return self._call("around_loss", step) or nullcontext()

    def after_update(self, step: Step) -> None:
        self._call("after_update", step)

    def after_step(self, step: Step) -> None:
        self._call("after_step", step)

    def after_epoch(self, figures: dict[str, float]) -> None:
        self._call("after_epoch", figures)

    def parameters(self) -> list[nn.Parameter]:
        """Not those of a module in eval mode, such as a teacher."""
        layers = self.owner.modules() if isinstance(self.owner, nn.Module) else ()
        fixed = {p for layer in layers if not layer.training for p in layer.parameters(False)}
        return [p for p in self._call("parameters") or () if p.requires_grad and p not in fixed]

    def state_dict(self) -> State:
        """With its plain attributes, and one for each process, whose tables may differ."""
        try:
            declared = _encoded(self._call("state_dict") or {})
        except TypeError as error:
            raise InputError(f"The state_dict of {self._name} holds {error}.") from None
        state = {"declared": declared, "attributes": dict(self._attributes())}
        return {"processes": self._world.all_gather(tree_map_only(Tensor, Tensor.cpu, state))}

    def load_state_dict(self, state: State) -> None:
        ours = state["processes"][self._world.rank % len(state["processes"])]
        for name, value in ours["attributes"].items():
            _restore_attribute(self.owner, name, _decoded(value, self._like.device))
        declared = _decoded(ours["declared"], self._like.device)
        if isinstance(self.owner, nn.Module):
            _reshape_buffers(self.owner, declared)
        self._call("load_state_dict", declared)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        internal = vars(nn.Module()).keys()
        for name, value in getattr(self.owner, "__dict__", {}).items():
            if name not in internal:
                with suppress(TypeError):  # a function, a file or the like, which is no state
                    yield name, _encoded(value)

    def _call(self, method: str, *arguments: object) -> Any:
        return getattr(self.owner, method)(*arguments) if hasattr(self.owner, method) else None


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
            if name in (layer := module.get_submodule(path))._buffers:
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
