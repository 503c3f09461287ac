"""Flags that follow from the settings, and the steps that begin and end each command."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_origin

import typer
from typer import Argument, Option

from unshaken.errors import Interrupted
from unshaken.settings import Role, Settings

if TYPE_CHECKING:
    from unshaken.evaluation.result import Evaluation
    from unshaken.progress import Display

F = TypeVar("F", bound=Callable[..., Any])

FAILED, BAD_INPUT, BELOW_REQUIREMENT = 1, 2, 3

Text = str | None
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Devices = Annotated[
    int | None, Option(help="Share the work between this many GPUs or CPU processes.")
]
Trust = Annotated[
    bool, Option("--trust", help="Open a TorchScript or .pt2 file, which can run code.")
]
Target = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a model file or a model's name.")
]
Norm = Annotated[Text, Option(help="linf, l2 or l1. Default: the run's, or linf.")]


def with_flags(*kinds: type[Settings], role: Role = Role.NONE) -> Callable[[F], F]:
    """Give a command a flag for each of these settings, which it receives as `**flags`.

    Their values stay text, so that a flag and a config key are read and checked by the same code.
    """

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        *parameters, _ = signature.parameters.values()
        for kind in kinds:
            for name, about in kind.about(role, unless=Role.NO_FLAG).items():
                if name in signature.parameters:
                    continue
                field, text = kind.model_fields[name], about.help
                values: Any = bool if field.annotation is bool else Text
                if get_origin(field.annotation) in (tuple, dict):
                    values, text = list[str] | None, f"{text} Can be repeated."
                elif field.default and role is Role.NONE:
                    text = f"{text} Default: {field.default}."
                dashed = name.replace("_", "-")
                flag = Option(about.flag or f"--{dashed}", help=text)
                if field.annotation == bool | None:  # as text, "no" still counts as given
                    flag = Option(f"--{dashed}/--no-{dashed}", help=text, callback=_as_text)
                    values = bool | None
                annotation, default = Annotated[values, flag], False if values is bool else None
                parameters.append(
                    inspect.Parameter(
                        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                    )
                )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _as_text(answer: bool | None) -> str | None:
    return None if answer is None else str(answer)


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in flags.items() if value not in (None, False, [], ())}


@contextmanager
def working(context: typer.Context) -> Iterator["Display"]:
    """Start the other processes, if any. A signal ends the command with its usual code."""
    from unshaken.distributed import join_world
    from unshaken.distributed.launch import launched
    from unshaken.progress import Display
    from unshaken.runtime.allocator import retune_allocator

    retune_allocator()
    flags, leads = context.params, True
    try:
        with launched(flags.get("devices"), flags.get("device") or "auto", sys.argv[1:]):
            leads = join_world().is_leader
            yield Display(leads and not flags.get("quiet"))
    except Interrupted as stop:
        if leads:
            print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None


def show(result: "Evaluation", as_json: bool) -> None:
    say(json.dumps(result.to_dict()) if as_json else str(result))


def say(text: str) -> None:
    """Print to stdout, on the first process only."""
    if "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0":
        print(text)


def plain(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
