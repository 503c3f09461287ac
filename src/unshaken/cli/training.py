"""`train` and `resume`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import File, Number, Text, Whole


def train(
    context: typer.Context,
    config: Annotated[
        File, Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    data: Annotated[
        Text, Option(help="A name, a folder, a CSV or an .npz. Default: sample.")
    ] = None,
    model: Annotated[Text, Option(help="See `unshaken list models`.")] = None,
    method: Annotated[Text, Option(help="See `unshaken list methods`. Default: fast.")] = None,
    eps: Annotated[Text, Option(help="The budget, such as 0.1 or 8/255.")] = None,
    norm: o.Norm = None,
    out: Annotated[Text, Option(help="The run folder. Default: one under runs/.")] = None,
    epochs: Annotated[Whole, Option(help="Default: the method's.")] = None,
    minutes: Annotated[Number, Option(help="Train for this long, in place of --epochs.")] = None,
    batch_size: Annotated[Whole, Option(help="Over all devices. Default: the method's.")] = None,
    micro_batch_size: o.MicroBatch = None,
    lr: Annotated[Number, Option(help="The peak learning rate. Default: the method's.")] = None,
    image_size: o.ImageSize = None,
    augment: Annotated[Text, Option(help="none, flip, crop-flip, resized-crop, ...")] = None,
    activation: o.Activation = None,
    weights: o.Weights = None,
    mean: o.Mean = None,
    std: o.Std = None,
    trust: o.Trust = False,
    limit: Annotated[Whole, Option(help="Train on only this many images.")] = None,
    val: Annotated[Text, Option(help="More data, or a count or share to hold out.")] = None,
    test: Annotated[Number, Option(help="To hold out of data that has no test split.")] = None,
    select_on: Annotated[Text, Option(help="val (default), or test to reproduce papers.")] = None,
    suite: Annotated[Text, Option(help="For the final evaluation. Default: standard.")] = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = None,
    precision: o.Precision = None,
    accelerate: o.Accelerate = None,
    checkpoint_minutes: Annotated[Number, Option(help="Within an epoch. Default: 5.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")] = False,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Train a robust model, evaluate it, and write a run folder with a report."""
    with o.working(context) as display:
        from unshaken import jobs

        o.show(jobs.train_and_judge(config, o.given(context, "config"), display), as_json)


def resume(
    context: typer.Context,
    run: Annotated[Path, Argument(help="The run folder.")],
    model: o.OwnNetwork = None,
    trust: o.Trust = False,
    data: Annotated[Text, Option(help="The run's data, if it has moved.")] = None,
    val: Annotated[Text, Option(help="The run's separate validation data, likewise.")] = None,
    micro_batch_size: o.MicroBatch = None,
    device: o.Device = None,
    devices: o.Devices = None,
    precision: o.Precision = None,
    accelerate: o.Accelerate = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Continue an interrupted run from its last checkpoint, then evaluate it."""
    with o.working(context) as display:
        from unshaken import jobs

        o.show(jobs.resume_and_judge(run, o.given(context, "run"), display), as_json)
