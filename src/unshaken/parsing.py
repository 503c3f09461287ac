"""Read budgets, image sizes and channel statistics as people type them. This needs no PyTorch."""

import math
import re
from fractions import Fraction
from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from unshaken.errors import InputError
from unshaken.settings import Number, Positive

MAX_SIDE = 4096
LARGEST_SCALING = 10  # a mean or deviation above this is taken for one in grey levels


def parse_eps(eps: Any) -> float:
    """A budget given as a number, or as a fraction in a string such as "8/255"."""
    try:
        top, _, bottom = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(top) / float(bottom) if bottom else float(eps)
    except (TypeError, ValueError, ZeroDivisionError):
        value = math.nan
    if isinstance(eps, bool) or not 0 <= value < math.inf:
        raise InputError(f'eps must be a number from 0 up, such as 0.1 or "8/255", not {eps!r}.')
    return value


def format_eps(eps: float) -> str:
    """The budget as people write it: 0.1, or 8/255."""
    levels = Fraction(eps * 255).limit_denominator(2)
    if round(eps, 4) != eps and math.isclose(levels, eps * 255):
        return f"{float(levels):g}/255"
    return f"{eps:.6g}"


def _parse_size(size: Any) -> Any:
    sides = re.split(r"\s*[x×,]\s*", size.strip().lower()) if isinstance(size, str) else size
    sides = [str(side) for side in (sides if isinstance(sides, list | tuple) else [sides])]
    if len(sides) not in (1, 2) or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"write a side, such as 224, or HEIGHTxWIDTH, not {size!r}.")
    height, width = int(sides[0]), int(sides[-1])
    if max(height, width) > MAX_SIDE:
        raise InputError(f"{max(height, width)} is over the limit of {MAX_SIDE} pixels.")
    return height if height == width else (height, width)


def _parse_target(size: Any) -> Any:
    """One side keeps the aspect ratio, and two stretch, even if they are equal."""
    parsed = _parse_size(size)
    has_two = isinstance(size, list | tuple) and len(size) == 2
    has_two |= isinstance(size, str) and not size.strip().isdecimal()
    return (parsed, parsed) if has_two and isinstance(parsed, int) else parsed


def _each(values: Any) -> Any:
    if isinstance(values, str):
        return values.strip("[]()").replace(",", " ").split()
    values = values.flatten().tolist() if hasattr(values, "flatten") else values
    return [values] if isinstance(values, int | float) else values


def _of_unit_pixels(values: tuple[float, ...]) -> tuple[float, ...]:
    if not values or max(map(abs, values)) > LARGEST_SCALING:
        raise InputError(
            "give values for pixels from 0 to 1. If yours are for 255, divide by that."
        )
    return values


def _path(value: Any) -> str:
    if not isinstance(value, str | PathLike):
        raise InputError("must be the path of a file. Load a state dict yourself.")
    return fspath(value)


Budget = Annotated[float, BeforeValidator(parse_eps)]
ImageSize = Annotated[int | tuple[int, int], BeforeValidator(_parse_size)]
"""The side of a square, or height and width."""
ResizeTarget = Annotated[int | tuple[int, int], BeforeValidator(_parse_target)]
FilePath = Annotated[str, BeforeValidator(_path)]
Mean = Annotated[tuple[Number, ...], BeforeValidator(_each), AfterValidator(_of_unit_pixels)]
Deviation = Annotated[tuple[Positive, ...], BeforeValidator(_each), AfterValidator(_of_unit_pixels)]
