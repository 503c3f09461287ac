"""See which files a user's code runs and reads, through Python's audit events."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from unshaken.user_code.sources import is_users

_watchers: list[set[Path]] = []


@contextmanager
def watching() -> Iterator[set[Path]]:
    """Collect the user's files that are run or read inside the block."""
    _install()
    _watchers.append(used := set[Path]())
    try:
        yield used
    finally:
        _watchers.pop()


@cache
def _install() -> None:
    sys.addaudithook(_note)  # a hook cannot be removed, so it idles between blocks


def _note(event: str, details: tuple[Any, ...]) -> None:
    if not _watchers or event not in ("exec", "open"):
        return
    if event == "exec":  # an import may read only the cached bytecode
        file = getattr(details[0], "co_filename", None)
    else:
        file = None if details[2] & (os.O_WRONLY | os.O_CREAT) else details[0]
    if isinstance(file, str | bytes | os.PathLike):
        path = Path(os.fsdecode(file)).absolute()
        if path.suffix != ".pyc" and is_users(str(path)) and _for_user(sys._getframe(1)):
            _watchers[-1].add(path)


def _for_user(frame: FrameType | None) -> bool:
    """What a library reads as it is imported is its own affair, and is read only the first time."""
    while frame:
        if is_users(frame.f_code.co_filename):
            return True
        # Above this package's own frames there is only the script that called us.
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__package__") == __package__:
            return False
        frame = frame.f_back
    return False
