"""`export`, `predict` and `attack`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import Text, plain

Pictures = Annotated[list[Path], Argument(help="Picture files, or folders of them.")]


def export(
    context: typer.Context,
    target: o.Target,
    out: Annotated[Path, Option(help="Ends in .onnx, .pt2 or .safetensors.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    fingerprints: Annotated[
        bool, Option(help="Include a hash of each training image, for the finding Not a test set.")
    ] = True,
    image_size: o.ImageSize = None,
    weights: o.Weights = None,
    activation: o.Activation = None,
    mean: o.Mean = None,
    std: o.Std = None,
    trust: o.Trust = False,
    model: o.OwnNetwork = None,
    which: o.Which = "best",
    live: o.Live = False,
    as_json: o.AsJson = False,
) -> None:
    """Write a model, with its class names and preprocessing, to a file that runs anywhere."""
    from unshaken import deployment

    options = o.given(context, *o.OF_MODEL, "fingerprints")
    path = deployment.export(o.loaded(context), **options, fingerprints=fingerprints)
    print(json.dumps({"file": str(path)}) if as_json else f"{plain(str(path))} predicts the same.")


def predict(
    context: typer.Context,
    target: o.Target,
    images: Pictures,
    image_size: o.ImageSize = None,
    weights: o.Weights = None,
    activation: o.Activation = None,
    mean: o.Mean = None,
    std: o.Std = None,
    trust: o.Trust = False,
    model: o.OwnNetwork = None,
    which: o.Which = "best",
    live: o.Live = False,
    device: o.Device = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Label new pictures. Each line has a file, its class and the probability."""
    from unshaken import deployment

    options = o.given(context, *o.OF_MODEL)
    answers = deployment.predict(o.loaded(context), **options, progress=not quiet)
    lines = (f"{plain(a.file)}\t{plain(a.name)}\t{a.probability:.3f}" for a in answers)
    print(json.dumps({"predictions": [*map(asdict, answers)]}) if as_json else "\n".join(lines))


def attack(
    context: typer.Context,
    target: o.Target,
    images: Pictures,
    out: Annotated[Path, Option(help="A new folder for the PNG files.")] = Path("adversarial"),
    eps: Annotated[Text, Option(help="Such as 4/255. Default: the run's.")] = None,
    norm: o.Norm = None,
    attack: Annotated[Text, Option(help="Such as apgd. Default: 50 steps of blurred PGD.")] = None,
    image_size: o.ImageSize = None,
    weights: o.Weights = None,
    activation: o.Activation = None,
    mean: o.Mean = None,
    std: o.Std = None,
    trust: o.Trust = False,
    model: o.OwnNetwork = None,
    which: o.Which = "best",
    live: o.Live = False,
    seed: o.Seed = None,
    device: o.Device = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
) -> None:
    """Write a PNG for each picture that tries to change the model's answer."""
    from unshaken import attacks, deployment

    options = o.given(context, *o.OF_MODEL)
    if attack is not None:
        options["attack"] = attacks.from_text(attack)
    attempts = deployment.attack_pictures(o.loaded(context), **options, progress=not quiet)
    lines = (
        f"{plain(a.written)}\t{plain(f'{a.before} -> {a.after}' if a.fools_model else a.before)}"
        for a in attempts
    )
    print(json.dumps({"attempts": [*map(asdict, attempts)]}) if as_json else "\n".join(lines))
