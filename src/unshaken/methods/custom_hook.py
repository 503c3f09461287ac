"""Run the hooks of a user's object, train its parameters, and save its state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from unshaken.errors import InputError
from unshaken.methods.custom_state import restore, state_of
from unshaken.methods.hooks import Context, History, Hook, State
from unshaken.methods.step import Step


class UserHook(Hook):
    """Passes each call on to the user's object, if that has a method of the same name."""

    def __init__(self, name: str, owner: Any, context: Context) -> None:
        self.owner, self._name, self._context = owner, name, context
        self._like = next(context.network.module.parameters())
        self._call("before_run", context)
        if isinstance(owner, nn.Module):
            if any(map(nn.parameter.is_lazy, owner.parameters())):
                raise InputError(f"{name} has lazy layers. Give them their sizes in `before_run`.")
            owner.to(self._like.device, torch.promote_types(self._like.dtype, torch.float32))
        elif not hasattr(owner, "parameters") and _holds_trainable(owner):
            context.say(f"{name} is no nn.Module, so the parameters in it are not trained.")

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
        if step.clock.batch == 0:
            self._check_all_are_trained()

    def after_epoch(self, figures: dict[str, float]) -> None:
        self._call("after_epoch", figures)

    def parameters(self) -> list[nn.Parameter]:
        """Not those of a module in eval mode, such as a teacher, or of the object's optimiser."""
        layers = self.owner.modules() if isinstance(self.owner, nn.Module) else ()
        fixed = {p for layer in layers if not layer.training for p in layer.parameters(False)}
        for value in getattr(self.owner, "__dict__", {}).values():
            if isinstance(value, torch.optim.Optimizer):
                fixed |= {p for group in value.param_groups for p in group["params"]}
        return [p for p in self._call("parameters") or () if p.requires_grad and p not in fixed]

    def state_dict(self) -> State:
        """One state for each process, since their tables may differ."""
        try:
            state = state_of(self.owner)
        except TypeError as error:
            raise InputError(f"The state_dict of {self._name} holds {error}.") from None
        world = self._context.world
        return {"processes": world.all_gather(tree_map_only(Tensor, Tensor.cpu, state))}

    def load_state_dict(self, state: State) -> None:
        ours = state["processes"][self._context.world.rank % len(state["processes"])]
        restore(self.owner, ours, self._like.device)

    def _check_all_are_trained(self) -> None:
        groups = self._context.optimiser.param_groups
        trained = {p for group in groups for p in group["params"]}
        if any(p.grad is not None and p not in trained for p in self.parameters()):
            raise InputError(
                f"{self._name} made parameters after the run began, which the optimiser does not "
                "have. Make them in `__init__` or `before_run`."
            )

    def _call(self, method: str, *arguments: object) -> Any:
        return getattr(self.owner, method)(*arguments) if hasattr(self.owner, method) else None


def _holds_trainable(owner: object) -> bool:
    return any(
        isinstance(value, nn.Parameter) or (isinstance(value, nn.Module) and value.training)
        for value in getattr(owner, "__dict__", {}).values()
    )
