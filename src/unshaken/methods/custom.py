"""A user's code as a part: a function, or an object with state, parameters and hooks."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from unshaken.errors import InputError
from unshaken.methods.custom_hook import UserHook
from unshaken.methods.hooks import Context, Hook, Part


class UserPart(Part):
    """What a user's loss terms, attacks and schedules have in common."""

    kind: Literal["custom"] = "custom"
    name: str
    """What metrics and reports call it."""
    function: Callable[..., Any] | None = Field(None, exclude=True)
    """Your function or object."""
    layers: tuple[str, ...] = ()
    """The layers whose output it reads. The function may also name them, in its own `layers`."""
    recordable: ClassVar[bool] = False

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A run gets its own copy of an object with a `state_dict`, as it does of the model."""
        stateful = hasattr(self._owner, "state_dict")
        return self.but(function=copy.deepcopy(self.function, memo)) if stateful else self

    def build(self, context: Context) -> Hook | None:
        if self.function is None:
            raise InputError(
                f"The part {self.name!r} is Python code, which a config file cannot hold. "
                "Pass the same method again, from Python or as FILE.py:CALLABLE."
            )
        if inspect.isroutine(owner := self._owner) or isinstance(owner, partial):
            return None
        if any(owner is other for other in context.user_objects):  # it serves as two parts
            return None
        context.user_objects.append(owner)
        return UserHook(self.name, owner, context)

    def feature_layers(self) -> tuple[str, ...]:
        named = getattr(self._owner, "layers", ())  # it may be a ModuleList, which names nothing
        names = (
            [named] if isinstance(named, str) else named if isinstance(named, list | tuple) else ()
        )
        return (*self.layers, *(name for name in names if isinstance(name, str)))

    def user_code(self) -> dict[str, Any]:
        return {self.name: self.function}

    def call(self, argument: object) -> Any:
        assert self.function is not None  # `build` refuses a part without it
        return self.function(argument)

    @property
    def _owner(self) -> Any:
        return self.function.__self__ if inspect.ismethod(self.function) else self.function
