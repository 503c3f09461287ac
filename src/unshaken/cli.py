"""The command line: arguments in, text out. PyTorch is imported only once a command runs."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from unshaken import __version__
from unshaken.errors import InputError, TrainingError

if TYPE_CHECKING:
    from unshaken.evaluation.result import Evaluation

FAILED, BAD_INPUT, BELOW_REQUIREMENT = 1, 2, 3

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Text = str | None
Whole = int | None
Number = float | None
File = Path | None
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Norm = Annotated[Text, Option(help="linf (default) or l2.")]
Seed = Annotated[Whole, Option(help="Default: 0.")]
Device = Annotated[Text, Option(help="auto (default), cpu, cuda, cuda:1, ...")]
Precision = Annotated[Text, Option(help="auto (default), float32 or bfloat16.")]
Weights = Annotated[Text, Option(help="A safetensors file or a PyTorch state dict.")]
Activation = Annotated[Text, Option(help="Of a named network: relu (default), silu, gelu, ...")]
OwnNetwork = Annotated[Text, Option(help="FILE.py:CALLABLE, for a run of your own network.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Train adversarially robust image classifiers, and measure them.

    \b
      unshaken train --out runs/first    # the embedded sample, with a report
      unshaken eval runs/first --eps 0.05,0.1,0.15
      unshaken list methods
    """


@app.command()
def train(
    context: typer.Context,
    config: Annotated[
        File, Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    data: Annotated[Text, Option(help="An .npz file. Default: the embedded sample.")] = None,
    model: Annotated[Text, Option(help="A name, a run folder or FILE.py:CALLABLE.")] = None,
    method: Annotated[Text, Option(help="See `unshaken list methods`. Default: fast.")] = None,
    eps: Annotated[Text, Option(help="The budget, such as 0.1 or 8/255.")] = None,
    norm: Norm = None,
    out: Annotated[Text, Option(help="The run folder. Default: a new one under runs/.")] = None,
    epochs: Annotated[Whole, Option(help="Default: the method's.")] = None,
    minutes: Annotated[Number, Option(help="Train for this long, in place of --epochs.")] = None,
    batch_size: Annotated[Whole, Option(help="Default: the method's.")] = None,
    lr: Annotated[Number, Option(help="The peak learning rate. Default: the method's.")] = None,
    augment: Annotated[Text, Option(help="none, flip, crop, crop-flip, shift, shift-flip.")] = None,
    activation: Activation = None,
    weights: Weights = None,
    val: Annotated[Text, Option(help="An .npz file, or a count or share to hold out.")] = None,
    test: Annotated[Number, Option(help="To hold out of data that has no test split.")] = None,
    select_on: Annotated[Text, Option(help="val (default), or test to reproduce papers.")] = None,
    suite: Annotated[Text, Option(help="For the final evaluation. Default: standard.")] = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Train a robust model, evaluate it, and write a run folder with a report."""
    from unshaken import jobs
    from unshaken.progress import Display

    flags = _given(context, "config")
    _print(jobs.train_and_judge(config, flags, Display(not quiet)), as_json)


@app.command()
def resume(
    context: typer.Context,
    run: Annotated[Path, Argument(help="The run folder.")],
    model: OwnNetwork = None,
    data: Annotated[Text, Option(help="The run's data, if it has moved.")] = None,
    device: Device = None,
    precision: Precision = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Continue an interrupted run from its last finished epoch, then evaluate it."""
    from unshaken import jobs
    from unshaken.progress import Display

    _print(jobs.resume_and_judge(run, _given(context, "run"), Display(not quiet)), as_json)


@app.command("eval")
def evaluate(
    context: typer.Context,
    target: Annotated[str, Argument(help="A run folder, FILE.py:CALLABLE or a network's name.")],
    data: Annotated[Text, Option(help="An .npz file, or sample. Default: the run's.")] = None,
    eps: Annotated[Text, Option(help="Such as 8/255. Several, with commas, give a curve.")] = None,
    norm: Norm = None,
    suite: Annotated[
        list[str] | None, Option(help="standard (default), quick, autoattack.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(help="Such as pgd or pgd:steps=50,restarts=2. Can be repeated.")
    ] = None,
    masking: Annotated[bool, Option("--masking", help="Gradient-masking curves only.")] = False,
    limit: Annotated[Whole, Option(help="Evaluate only the first this many images.")] = None,
    require: Annotated[
        Number, Option(min=0, max=1, help="Exit with 3 if robust accuracy is below this fraction.")
    ] = None,
    out: Annotated[Text, Option(help="A folder for the verdict, examples and report.")] = None,
    png: Annotated[bool, Option("--png", help="Also save the examples as PNG files.")] = False,
    weights: Weights = None,
    activation: Activation = None,
    model: OwnNetwork = None,
    which: Annotated[str, Option(help="The run's best or last weights.")] = "best",
    live: Annotated[bool, Option("--live", help="The run's weights before averaging.")] = False,
    batch_size: Annotated[Whole, Option(help="Lower it if memory runs out.")] = None,
    seed: Seed = None,
    device: Device = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Measure a model's clean and robust accuracy."""
    from unshaken import jobs
    from unshaken.evaluation.request import Candidate
    from unshaken.progress import Display

    candidate = Candidate(target, weights, model, which, live, activation)
    of_candidate = ("target", "weights", "model", "which", "live", "activation")
    options = _given(context, *of_candidate, "masking", "attack")
    if eps is not None:
        options["eps"] = _budgets(eps)
    if suite or attack:
        options["suite"] = jobs.suite_from_flags(suite or [], attack or [])
    if masking:
        return _print_masking(candidate, options, as_json)
    options.pop("require", None)
    result = jobs.judge(candidate, Display(not quiet), **options)
    _print(result, as_json)
    if require is not None and not result.robust_accuracy >= require:
        print(f"Robust accuracy is below the required {require:.1%}.", file=sys.stderr)
        raise typer.Exit(BELOW_REQUIREMENT)
    return None


@app.command("list")
def list_names(
    kind: Annotated[str, Argument(help="methods, attacks, suites, models or data.")] = "methods",
    as_json: AsJson = False,
) -> None:
    """Show the names that other commands accept."""
    from unshaken import jobs

    names = jobs.catalogue(kind)
    width = max(map(len, names))
    lines = (f"{name:{width}}  {summary}" for name, summary in names.items())
    print(json.dumps(names) if as_json else "\n".join(lines))


def _given(context: typer.Context, *apart_from: str) -> dict[str, Any]:
    """The flags that the user set."""
    skipped = {"as_json", "quiet", *apart_from}
    return {
        name: value
        for name, value in context.params.items()
        if name not in skipped and value is not None and value is not False and value != ()
    }


def _budgets(text: str) -> list[str]:
    parts = text.split(",")
    if len(parts) == 2 and all(part.isdigit() for part in parts):
        raise InputError(f"eps {text} could be one number or two. Write decimals with a point.")
    return parts


def _print(result: "Evaluation", as_json: bool) -> None:
    print(json.dumps(result.to_dict()) if as_json else result)


def _print_masking(candidate: Any, options: dict[str, Any], as_json: bool) -> None:
    from unshaken.evaluation.masking import masking_curves

    if extra := options.keys() - {"data", "eps", "norm", "limit", "seed", "device"}:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(extra))
        raise InputError(f"--masking gives no verdict, so leave out {flags}.")
    curves = masking_curves(candidate, **options)
    print(json.dumps(asdict(curves)) if as_json else curves)


def main() -> None:
    try:
        app(prog_name="unshaken")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
