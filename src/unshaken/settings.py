"""The base of every configurable thing: a frozen, validated value that round-trips through YAML."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeGuard

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from unshaken.errors import InputError, unknown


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
    elif problem["type"] == "union_tag_invalid":
        kinds = context["expected_tags"].replace("'", "").split(", ")
        message = str(unknown("kind", context["tag"], kinds))
    elif problem["type"] == "union_tag_not_found":
        message = "write a mapping that says which part this is, with the key 'kind'."
    elif isinstance(given, str | int | float | None):
        message = f"{problem['msg']}, not {given!r}."
    else:
        message = f"{problem['msg']}."
    place = ".".join(str(key) for key in problem["loc"] if "[" not in str(key))
    return f"{place}: {message}" if place else message
