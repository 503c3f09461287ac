"""`report` and `reproduce`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import File, Number, Text, Whole


def report(
    folders: Annotated[list[Path], Argument(help="Of runs or evaluations.")],
    out: Annotated[
        File, Option(help="Ends in .html, or for the table alone .md, .tex, .csv.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Draw one run, or compare several, on one offline page."""
    from unshaken import reports

    path = str(reports.report(*folders, out=out, overwrite=overwrite))
    print(json.dumps({"file": path}) if as_json else path)


def reproduce(
    context: typer.Context,
    study: Annotated[
        str, Argument(help="See `unshaken list studies`, or name your own YAML file.")
    ],
    out: Annotated[Text, Option(help="Machines can share it. Default: runs/studies.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after the plan and its time.")] = False,
    scale: Annotated[Number, Option(help="Below 1, shrink data, network and epochs.")] = None,
    only: Annotated[
        list[str] | None, Option(help="A table, row or column, by name. Can be repeated.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(help="Use other data, as in cifar10=FILE.npz. Can be repeated.")
    ] = None,
    seeds: Annotated[Whole, Option(help="Use only this many of the study's seeds.")] = None,
    limit: Annotated[Whole, Option(help="Attack only this many test images.")] = None,
    suite: Annotated[Text, Option(help="In place of standard: autoattack, or quick.")] = None,
    device: o.Device = None,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Make a paper's table or figure, with the published values beside ours."""
    with o.working(context):
        from unshaken import studies

        options = o.given(context)
        if data:
            pairs = (text.partition("=") if "=" in text else ("*", "", text) for text in data)
            options["data"] = {name: other for name, _, other in pairs}
        outcome = studies.reproduce(**options, progress=not quiet)
    o.say(json.dumps(outcome.to_dict()) if as_json else str(outcome))
    if outcome.failures:
        raise typer.Exit(o.FAILED)
