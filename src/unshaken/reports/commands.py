"""Write the commands that repeat a run or an evaluation."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from unshaken.evaluation.suites import SUITES
from unshaken.parsing import format_eps, parse_eps

FLAGS = {"network": "model"}


def evaluation_command(arguments: Mapping[str, Any]) -> str:
    """What was a Python object stands in capitals, for the reader to fill in."""
    words = ["unshaken", "eval", arguments["model"] or "MODEL"]
    for key, value in arguments.items():
        if key != "model":
            words += _flags(key, value)
    return shlex.join(words)


def _flags(key: str, value: Any) -> Iterator[str]:
    flag = f"--{FLAGS.get(key, key).replace('_', '-')}"
    if key == "suite":
        for entry in value if value != ["standard"] else ():
            yield from ("--suite" if entry in SUITES else "--attack", entry or "ATTACK")
    elif value is True:
        yield flag
    else:
        yield from (flag, key.upper() if value is None else _text(key, value))


def _text(key: str, value: Any) -> str:
    if key == "eps":  # with a point, or two whole budgets would read as one decimal
        return ",".join(short if "/" in (short := _budget(eps)) else repr(eps) for eps in value)
    if isinstance(value, Mapping):
        return ",".join(f"{name}={target}" for name, target in value.items())
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _budget(eps: float) -> str:
    return format_eps(eps) if parse_eps(format_eps(eps)) == eps else ""
