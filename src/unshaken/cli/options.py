"""The flags that several commands share, and the steps that begin and end each command."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from unshaken.errors import Interrupted

if TYPE_CHECKING:
    from unshaken.evaluation.result import Evaluation
    from unshaken.progress import Display
    from unshaken.runs.loaded_model import LoadedModel

FAILED, BAD_INPUT, BELOW_REQUIREMENT = 1, 2, 3

Text = str | None
Whole = int | None
Number = float | None
File = Path | None
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Norm = Annotated[Text, Option(help="linf (default) or l2.")]
Seed = Annotated[Whole, Option(help="Default: 0.")]
Device = Annotated[Text, Option(help="auto (default), cpu, cuda, cuda:1, ...")]
Devices = Annotated[Whole, Option(help="Share the work between this many GPUs or CPU processes.")]
Precision = Annotated[Text, Option(help="auto (default), float32 or bfloat16.")]
Accelerate = Annotated[Text, Option(help="On a GPU: auto (default), compile or never.")]
MicroBatch = Annotated[Whole, Option(help="Hold only this many images at once, to save memory.")]
ImageSize = Annotated[
    Text, Option(help="Such as 224 or 96x128. Default: the model's or the data's.")
]

Target = Annotated[str, Argument(help="A run folder, a .pt2 file or a model's name.")]
Weights = Annotated[Text, Option(help="A safetensors file or a PyTorch checkpoint.")]
Activation = Annotated[Text, Option(help="Of a named network: relu (default), silu, gelu, ...")]
Mean = Annotated[Text, Option(help="If the network expects standardised images: 0.49,0.46,0.41.")]
Std = Annotated[Text, Option(help="The deviation that goes with --mean.")]
Trust = Annotated[bool, Option("--trust", help="Open a .pt2 file, which can run code.")]
OwnNetwork = Annotated[Text, Option(help="FILE.py:CALLABLE, for a run of your own network.")]
Which = Annotated[str, Option(help="The run's best or last weights.")]
Live = Annotated[bool, Option("--live", help="The run's weights before averaging.")]

OF_MODEL = ("target", "weights", "model", "which", "live", "activation", "mean", "std", "trust")


def given(context: typer.Context, *apart_from: str) -> dict[str, Any]:
    """The flags that the user set."""
    skipped = {"as_json", "quiet", "devices", *apart_from}
    return {
        name: value
        for name, value in context.params.items()
        if name not in skipped and value is not None and value is not False and value != ()
    }


def loaded(context: typer.Context) -> "LoadedModel":
    from unshaken.runs.loaded_model import LoadedModel

    details = {key: value for key, value in given(context).items() if key in OF_MODEL}
    return LoadedModel(details.pop("target"), network=details.pop("model", None), **details)


@contextmanager
def working(context: typer.Context) -> Iterator["Display"]:
    """Start the team of processes, if any. A signal ends the command with its usual code."""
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
    """On stdout, once however many processes there are."""
    if "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0":
        print(text)


def plain(text: str) -> str:
    """A name that cannot break a table's lines or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
