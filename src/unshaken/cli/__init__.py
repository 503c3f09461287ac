"""The command line: arguments in, text out. PyTorch is imported only once a command runs."""

import json
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from unshaken import __version__
from unshaken.cli import deployment, evaluation, results, training
from unshaken.cli.options import BAD_INPUT, FAILED, AsJson
from unshaken.errors import InputError, TrainingError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(training.train)
app.command()(training.resume)
app.command("eval")(evaluation.evaluate)
app.command()(results.report)
app.command()(results.reproduce)
app.command()(deployment.export)
app.command()(deployment.robustbench)
app.command()(deployment.predict)
app.command()(deployment.attack)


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
      unshaken export runs/first --out model.pt2
      unshaken list methods
    """


@app.command("list")
def list_names(
    kind: Annotated[
        str, Argument(help="methods, attacks, suites, models, data or studies.")
    ] = "methods",
    as_json: AsJson = False,
) -> None:
    """Show the names that other commands accept."""
    from unshaken import jobs

    names = jobs.catalogue(kind)
    width = max(map(len, names))
    lines = (f"{name:{width}}  {summary}" for name, summary in names.items())
    print(json.dumps(names) if as_json else "\n".join(lines))


def main() -> None:
    try:
        app(prog_name="unshaken")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
