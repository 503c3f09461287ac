"""Choose a part's class by the key `kind`. Defining a class is all that it takes to add one."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BeforeValidator

from unshaken.errors import InputError, choose
from unshaken.methods.custom import UserPart
from unshaken.settings import Settings


def one_of(base: type[Settings]) -> BeforeValidator:
    """For a field that takes a subclass of `base`, a mapping that spells one out, or a function."""

    def build(value: Any) -> Any:
        if isinstance(value, base):
            return value
        kinds: dict[str, type[Settings]] = {}
        for each in _with_kinds(base):
            kinds.setdefault(each.model_fields["kind"].default, each)
        if isinstance(value, type):
            raise InputError(f"{value.__name__} is a class. Add (), to make one.")
        if isinstance(value, Mapping) and "kind" in value:
            return choose("kind", value["kind"], kinds)(**{str(k): v for k, v in value.items()})
        if "custom" in kinds and isinstance(value, UserPart):  # a Custom serves in any place
            return kinds["custom"](name=value.name, function=value.function, layers=value.layers)
        if "custom" in kinds and callable(value) and not isinstance(value, Settings):
            name = getattr(value, "__name__", type(value).__name__)
            return kinds["custom"](name=name, function=value)
        raise InputError("write a mapping that says which part this is, with the key 'kind'.")

    return BeforeValidator(build)


def _with_kinds(base: type[Settings]) -> Iterator[type[Settings]]:
    for subclass in base.__subclasses__():
        if "kind" in subclass.model_fields:
            yield subclass
        yield from _with_kinds(subclass)
