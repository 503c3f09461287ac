"""`export`, `robustbench`, `predict` and `attack`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from unshaken.cli import options as o
from unshaken.cli.options import Text, plain
from unshaken.config import (
    AttackOptions,
    InputOptions,
    ModelOptions,
    ResizeOptions,
    SubmissionOptions,
)

Pictures = Annotated[list[Path], Argument(help="Picture files, or folders of them.")]


@o.with_flags(ResizeOptions, ModelOptions)
def export(
    target: o.Target,
    out: Annotated[Path, Option(help="Ends in .onnx, .pt2 or .safetensors.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    fingerprints: Annotated[
        bool, Option(help="Include a hash of each training image, for the finding Not a test set.")
    ] = True,
    as_json: o.AsJson = False,
    **flags: Any,
) -> None:
    """Write a model, with its class names and preprocessing, to a file that runs anywhere."""
    from unshaken import deployment

    options = o.given(**flags, overwrite=overwrite)
    path = deployment.export(target, out, fingerprints=fingerprints, **options)
    print(json.dumps({"file": str(path)}) if as_json else f"{plain(str(path))} predicts the same.")


@o.with_flags(SubmissionOptions, ModelOptions)
def robustbench(
    target: o.Target,
    out: Annotated[Path, Option(help="A new folder.")] = Path("submission"),
    data: Annotated[Text, Option(help="The test images. Default: the run's.")] = None,
    eps: Annotated[Text, Option(help="8/255, or 0.5 under l2. Default: the run's.")] = None,
    norm: o.Norm = None,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Write what a RobustBench submission needs, and print its entry."""
    from unshaken import deployment

    options = o.given(**flags, eps=eps, norm=norm)
    entry = deployment.robustbench(target, out, data, progress=not quiet, **options)
    print(json.dumps(entry, indent=2))


@o.with_flags(InputOptions, ModelOptions)
def predict(
    target: o.Target,
    images: Pictures,
    smoothing: Annotated[
        Text, Option(help="Ask the smoothed classifier with this deviation of noise.")
    ] = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Label new pictures. Each line has a file, its class and the probability."""
    from unshaken import deployment

    answers = deployment.predict(
        target, images, smoothing=smoothing, progress=not quiet, **o.given(**flags)
    )
    lines = (f"{plain(a.file)}\t{plain(a.name)}\t{a.probability:.3f}" for a in answers)
    print(json.dumps({"predictions": [*map(asdict, answers)]}) if as_json else "\n".join(lines))


@o.with_flags(AttackOptions, ModelOptions)
def attack(
    target: o.Target,
    images: Pictures,
    out: Annotated[Path, Option(help="A new folder for the PNG files.")] = Path("adversarial"),
    eps: Annotated[Text, Option(help="Such as 4/255. Default: the run's.")] = None,
    norm: o.Norm = None,
    attack: Annotated[Text, Option(help="Such as apgd. Default: 50 steps of blurred PGD.")] = None,
    as_json: o.AsJson = False,
    quiet: o.Quiet = False,
    **flags: Any,
) -> None:
    """Write a PNG for each picture that tries to change the model's answer."""
    from unshaken import attacks, deployment

    options = o.given(**flags, eps=eps, norm=norm, attack=attack and attacks.from_text(attack))
    attempts = deployment.attack_pictures(target, images, out, progress=not quiet, **options)
    lines = (
        f"{plain(a.written)}\t{plain(f'{a.before} -> {a.after}' if a.fools_model else a.before)}"
        for a in attempts
    )
    print(json.dumps({"attempts": [*map(asdict, attempts)]}) if as_json else "\n".join(lines))
