"""`report` and `reproduce`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import Text
from unshaken.config import StudyOptions


def report(
    folders: Annotated[list[Path], Argument(help="Of runs or evaluations.")],
    out: Annotated[
        Path | None, Option(help="Ends in .html, or for the table alone .md, .tex, .csv.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Draw one run, or compare several, on one offline page."""
    from unshaken import reports

    path = str(reports.report(*folders, out=out, overwrite=overwrite))
    print(json.dumps({"file": path}) if as_json else path)


@o.with_flags(StudyOptions)
def reproduce(
    context: typer.Context,
    study: Annotated[
        str, Argument(help="See `unshaken list studies`, or name your own YAML file.")
    ],
    out: Annotated[Text, Option(help="Machines can share it. Default: runs/studies.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after the plan and its time.")] = False,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Make a paper's table or figure, with the published values beside ours."""
    with o.working(context):
        from unshaken import studies

        options = o.given(**flags, out=out, dry_run=dry_run)
        outcome = studies.reproduce(study, **options, progress=not quiet)
    o.say(json.dumps(outcome.to_dict()) if as_json else str(outcome))
    if outcome.failures:
        raise typer.Exit(o.FAILED)
