"""Tell whether parts that are passed as Python objects are still those that a run began with."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any


def code_digest(parts: list[Any]) -> str:
    """A hash of the names and floats in their code, which no comment or Python version changes."""
    codes = (function.__code__ for part in parts for function in _functions(part))
    return _digest(sorted({word for code in codes for word in _words(code)}))


def arguments_digest(parts: list[Any]) -> str:
    """A hash of the numbers and strings that they were made with."""
    values = (value for part in parts for value in _arguments(part))
    return _digest([value for value in values if isinstance(value, int | float | str)])


def _functions(part: Any) -> list[FunctionType]:
    part = part.func if isinstance(part, partial) else getattr(part, "__self__", part)
    own = (kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch."))
    members = [part, *(member for kind in own for member in vars(kind).values())]
    return [inspect.unwrap(each) for each in members if inspect.isfunction(each)]


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, float):
            yield repr(constant)


def _arguments(part: Any) -> Iterator[Any]:
    if isinstance(part, partial):
        yield from (*part.args, *part.keywords.values())
    owner = getattr(part, "__self__", part)
    for function in _functions(part):
        yield from function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not set yet
                yield cell.cell_contents
        if function.__name__ == "__init__":
            yield from (getattr(owner, name, None) for name in function.__code__.co_varnames)


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
