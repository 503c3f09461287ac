"""`eval`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from unshaken.cli import options as o
from unshaken.cli.options import Number, Text, Whole
from unshaken.errors import InputError

if TYPE_CHECKING:
    from unshaken.runs.loaded_model import LoadedModel

OF_MASKING = {"data", "eps", "norm", "limit", "seed", "device", "image_size", "labels"}
FLOORS = ("require", "require_clean", "require_class", "require_lower")


def _floor(figure: str) -> Any:
    return Option(min=0, max=1, help=f"Exit with 3 if {figure} is below this fraction, or is void.")


def evaluate(
    context: typer.Context,
    target: o.Target,
    data: Annotated[
        Text, Option(help="A name, a folder, a CSV or an .npz. Default: the run's.")
    ] = None,
    eps: Annotated[Text, Option(help="Such as 8/255. Several, with commas, give a curve.")] = None,
    norm: o.Norm = None,
    suite: Annotated[
        list[str] | None, Option(help="standard (default), quick, autoattack.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(help="Such as pgd or pgd:steps=50,restarts=2. Can be repeated.")
    ] = None,
    masking: Annotated[bool, Option("--masking", help="Gradient-masking curves only.")] = False,
    limit: Annotated[Whole, Option(help="Sample this many images, in proportion by class.")] = None,
    first: Annotated[Whole, Option(help="Take the first this many, as RobustBench does.")] = None,
    require: Annotated[Number, _floor("robust accuracy")] = None,
    require_clean: Annotated[Number, _floor("clean accuracy")] = None,
    require_class: Annotated[Number, _floor("any class's robust accuracy")] = None,
    require_lower: Annotated[Number, _floor("the interval's lower end")] = None,
    out: Annotated[Text, Option(help="A folder for the verdict, examples and report.")] = None,
    png: Annotated[bool, Option("--png", help="Also save the examples as PNG files.")] = False,
    image_size: o.ImageSize = None,
    labels: Annotated[
        Text,
        Option(help="The model's class for each of the data's: cat=281,dog=beagle, or a file."),
    ] = None,
    weights: o.Weights = None,
    activation: o.Activation = None,
    mean: o.Mean = None,
    std: o.Std = None,
    trust: o.Trust = False,
    model: o.OwnNetwork = None,
    which: o.Which = "best",
    live: o.Live = False,
    batch_size: Annotated[Whole, Option(help="Lower it if memory runs out.")] = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Measure a model's clean and robust accuracy."""
    with o.working(context) as display:
        from unshaken import attacks, jobs

        options = o.given(context, *o.OF_MODEL, "masking", "attack")
        if eps is not None:
            options["eps"] = _budgets(eps)
        if labels is not None:
            options["labels"] = jobs.labels_from_flag(labels)
        if suite or attack:
            options["suite"] = [*(suite or ()), *map(attacks.from_text, attack or ())]
        if masking:
            return _show_masking(o.loaded(context), options, as_json)
        floors = [options.pop(name, None) for name in FLOORS]
        result = jobs.judge(o.loaded(context), display, **options)
    o.show(result, as_json)
    if any(floor is not None for floor in floors) and (reasons := result.unmet(*floors)):
        print("\n".join(map(o.plain, reasons)), file=sys.stderr)
        raise typer.Exit(o.BELOW_REQUIREMENT)
    return None


def _budgets(text: str) -> list[str]:
    parts = text.split(",")
    if len(parts) == 2 and all(part.isdigit() for part in parts):
        raise InputError(f"eps {text} could be one number or two. Write decimals with a point.")
    return parts


def _show_masking(loaded: "LoadedModel", options: dict[str, Any], as_json: bool) -> None:
    from unshaken.evaluation.masking import masking_curves

    if extra := options.keys() - OF_MASKING:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(extra))
        raise InputError(f"--masking gives no verdict, so leave out {flags}.")
    curves = masking_curves(loaded, **options)
    o.say(json.dumps(asdict(curves)) if as_json else str(curves))
