"""The base of every configurable thing: a frozen, validated value that round-trips through YAML."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any, Self, TypeGuard, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from unshaken.errors import InputError, unknown

F = TypeVar("F", bound=Callable[..., Any])


def _no_bool(value: object) -> object:
    if isinstance(value, bool):  # YAML reads "yes" and "off" as booleans, which pass for 1 and 0
        raise InputError(f"must be a number, not {value}.")
    return value


Whole = Annotated[int, BeforeValidator(_no_bool)]
Number = Annotated[float, BeforeValidator(_no_bool)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Proportion = Annotated[Number, Field(ge=0, le=1)]


class Role(Flag):
    """What other code must know about a setting, so that none keeps a list of their names."""

    NONE = 0
    OF_MODEL = auto()
    """It describes one model, so it is dropped when a flag replaces a file's model."""
    OF_METHOD = auto()
    """It overrides the method's setting of the same name."""
    OF_DATA = auto()
    """It decides the images or the threat."""
    PATH = auto()
    """It may name a file, which lies elsewhere on another machine."""
    RESUMABLE = auto()
    """It may change when a run resumes."""
    NO_EFFECT = auto()
    """It changes no training step."""
    NO_FLAG = auto()
    NO_KEYWORD = auto()


@dataclass(frozen=True)
class About:
    """Annotates a setting. Its keyword, its flag and its line in the reference follow from this."""

    help: str
    role: Role = Role.NONE
    flag: str | None = None
    """The flag, if it is not the setting's name."""


class Settings(BaseModel):
    """Refuses unknown keys and bad values with an `InputError`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        for key in values:
            if key not in fields:
                raise unknown("setting", key, fields)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(_first_problem(error)) from None

    @classmethod
    def about(cls, role: Role = Role.NONE, unless: Role = Role.NONE) -> dict[str, About]:
        """The annotated settings that have `role`, and nothing of `unless`."""
        every = ((name, each) for name, f in cls.model_fields.items() for each in f.metadata)
        return {
            name: each
            for name, each in every
            if isinstance(each, About) and role in each.role and not each.role & unless
        }

    @classmethod
    def take(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Remove this class's settings from `values`, and return those that are not None."""
        taken = {name: values.pop(name) for name in cls.model_fields if name in values}
        return {name: value for name, value in taken.items() if value is not None}

    def but(self, **changes: Any) -> Self:
        """A copy with some settings changed. A mapping changes only the keys that it names.

        In a list of parts, such as a method's loss, the keys are positions from 0.
        """
        merged = dict(self)
        for key, change in changes.items():
            part = merged.get(key)
            if isinstance(part, Settings) and isinstance(change, Mapping):
                kind = getattr(part, "kind", None)
                change = {**dict(part), **change} if change.get("kind", kind) == kind else change
            elif _is_list_of_parts(part) and isinstance(change, Mapping):
                change = _with_items_changed(key, part, change)
            merged[key] = change
        return type(self)(**merged)


def with_keywords(*kinds: type[Settings], role: Role = Role.NONE) -> Callable[[F], F]:
    """For a function that takes these settings as `**settings`: show them in its signature."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        for kind in kinds:
            for name in kind.about(role, unless=Role.NO_KEYWORD):
                if name not in signature.parameters:
                    default = kind.model_fields[name].get_default(call_default_factory=True)
                    parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        known = [parameter.name for parameter in parameters]

        @wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            for name in keywords:
                if name not in known:
                    raise unknown("setting", name, known)
            return function(*args, **keywords)

        checked.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return cast(F, checked)

    return decorate


def _is_list_of_parts(value: object) -> TypeGuard[tuple[Settings, ...]]:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Settings)


def _with_items_changed(
    key: str, parts: tuple[Settings, ...], changes: Mapping[Any, Any]
) -> list[Settings]:
    for position, change in changes.items():
        if position not in range(len(parts)) or not isinstance(change, Mapping):
            raise InputError(
                f"{key}: write a list, or changes by position from 0 to {len(parts) - 1}, "
                "as in {0: {weight: 2}}."
            )
    return [part.but(**changes.get(position, {})) for position, part in enumerate(parts)]


def _first_problem(error: ValidationError) -> str:
    # Every branch of a union complains. The one that got furthest is the one that was meant.
    problem = max(error.errors(), key=lambda p: (p["type"] == "value_error", len(p["loc"])))
    context, given = problem.get("ctx", {}), problem["input"]
    if problem["type"] == "value_error":
        message = str(context["error"])
    elif isinstance(given, str | int | float | None):
        message = f"{problem['msg']}, not {given!r}."
    else:
        message = f"{problem['msg']}."
    place = ".".join(str(key) for key in problem["loc"] if "[" not in str(key))
    return f"{place}: {message}" if place else message
