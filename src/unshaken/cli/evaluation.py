"""`eval`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Option

from unshaken.cli import options as o
from unshaken.cli.options import Text
from unshaken.config import EvaluationOptions, ModelOptions, VerdictOptions
from unshaken.errors import InputError


def _floor(figure: str) -> Any:
    return Option(min=0, max=1, help=f"Exit with 3 if {figure} is below this fraction, or is void.")


@o.with_flags(VerdictOptions, EvaluationOptions, ModelOptions)
def evaluate(
    context: typer.Context,
    subject: o.Target,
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
    require: Annotated[float | None, _floor("robust accuracy")] = None,
    require_clean: Annotated[float | None, _floor("clean accuracy")] = None,
    require_class: Annotated[float | None, _floor("any class's robust accuracy")] = None,
    require_lower: Annotated[float | None, _floor("the interval's lower end")] = None,
    require_certified: Annotated[float | None, _floor("certified accuracy")] = None,
    out: Annotated[Text, Option(help="A folder for the verdict, examples and report.")] = None,
    png: Annotated[bool, Option("--png", help="Also save the examples as PNG files.")] = False,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Measure a model's clean and robust accuracy."""
    floors = require, require_clean, require_class, require_lower, require_certified
    flags["certify"] |= require_certified is not None
    has_floor = any(floor is not None for floor in floors)
    asked = any(flags[name] for name in VerdictOptions.model_fields)
    if masking and (suite or attack or asked or out or png or has_floor):
        raise InputError(
            "--masking gives no verdict, so leave out the flags that are about one, such as "
            "--suite, --radius, --certify, --out and --require."
        )
    with o.working(context) as display:
        from unshaken import attacks, jobs, masking_curves

        options = o.given(**flags, data=data, eps=eps, norm=norm, out=out, png=png)
        if eps is not None:
            options["eps"] = _budgets(eps)
        if "labels" in options:
            options["labels"] = jobs.labels_from_flag(options["labels"])
        if suite or attack:
            options["suite"] = [*(suite or ()), *map(attacks.from_text, attack or ())]
        if masking:
            curves = masking_curves(subject, **options)
            return o.say(json.dumps(asdict(curves)) if as_json else str(curves))
        result = jobs.evaluate_model(subject, display, **options)
    o.show(result, as_json)
    if has_floor and (reasons := result.unmet(*floors)):
        print("\n".join(map(o.plain, reasons)), file=sys.stderr)
        raise typer.Exit(o.BELOW_REQUIREMENT)
    return None


def _budgets(text: str) -> list[str]:
    parts = text.split(",")
    if len(parts) == 2 and all(part.isdigit() for part in parts):
        raise InputError(f"eps {text} could be one number or two. Write decimals with a point.")
    return parts
