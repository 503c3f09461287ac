"""The errors that users are meant to see, and the wording they share."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A mistake in what the caller passed. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """Training could not go on. The message says what was kept."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run
        """The `Run` up to its last good epoch, if there was one."""


class DivergedError(TrainingError):
    """The loss or the weights are no longer finite. Resuming would only repeat that."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which was saved first. The message says how to continue."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match if there is one."""
    names = list(known)
    near = get_close_matches(str(name).lower(), names, n=1)
    advice = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {advice}")


def require(module: str, extra: str) -> None:
    """Refuse early if an optional package is missing."""
    if find_spec(module) is None:
        raise InputError(
            f"This needs the package {module}, which is part of unshaken's {extra} extra: "
            f"pip install {module}"
        )


def listing(items: Iterable[str], most: int = 5) -> str:
    """The first few items, for a message."""
    every = list(items)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".:")


def choose(kind: str, name: object, options: Mapping[str, T]) -> T:
    if not isinstance(name, str) or name not in options:
        raise unknown(kind, name, options)
    return options[name]


def damaged(path: object, error: BaseException) -> InputError:
    return InputError(
        f"{path} is cut off or damaged ({first_line(error)}). Copy or download it again."
    )
