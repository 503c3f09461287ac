"""`train` and `resume`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import Text
from unshaken.config import Config
from unshaken.settings import Role


@o.with_flags(Config)
def train(
    context: typer.Context,
    config: Annotated[
        Path | None, Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    out: Annotated[Text, Option(help="The run folder. Default: one under runs/.")] = None,
    trust: o.Trust = False,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Train a robust model, evaluate it, and write a run folder with a report."""
    with o.working(context) as display:
        from unshaken import jobs

        given = o.given(**flags, out=out, trust=trust)
        o.show(jobs.train_and_evaluate(config, given, display), as_json)


@o.with_flags(Config, role=Role.RESUMABLE)
def resume(
    context: typer.Context,
    run: Annotated[Path, Argument(help="The run folder.")],
    model: Annotated[Text, Option(help="FILE.py:CALLABLE, for a run of your own network.")] = None,
    method: Annotated[Text, Option(help="FILE.py:CALLABLE, for a run of your own method.")] = None,
    teacher: Annotated[
        Text, Option(help="FILE.py:CALLABLE, for a run with such a teacher.")
    ] = None,
    data: Annotated[Text, Option(help="The run's data, if it has moved.")] = None,
    val: Annotated[Text, Option(help="The run's separate validation data, likewise.")] = None,
    trust: o.Trust = False,
    devices: o.Devices = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Continue an interrupted run from its last checkpoint, then evaluate it."""
    with o.working(context) as display:
        from unshaken import jobs

        given = o.given(
            **flags, model=model, method=method, teacher=teacher, data=data, val=val, trust=trust
        )
        o.show(jobs.resume_and_evaluate(run, given, display), as_json)
