"""Export a model to a file that runs without this package, and check that its logits match."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshaken import models
from unshaken.config import ModelOptions, ResizeOptions
from unshaken.data import Resize
from unshaken.deployment.formats import FORMATS
from unshaken.errors import InputError, TrainingError, choose, first_line
from unshaken.models import Provenance
from unshaken.models.metadata import Metadata
from unshaken.models.preprocessing import overridden
from unshaken.progress import Display
from unshaken.runs import files, is_run
from unshaken.runs.loaded_model import AnyModel, LoadedModel
from unshaken.runs.loading import needs_code
from unshaken.runtime import duplicate, isolated
from unshaken.runtime.hardware import at_least_two
from unshaken.runtime.outputs import logits_in
from unshaken.settings import with_keywords

CHECKED_BATCH_SIZES = (1, 3, 8)
RUN_FILES = ("best", "last", "state", "seen", "splits", "parts", "gallery")
TOLERANCE = 1e-3  # of the logits' spread


@with_keywords(ResizeOptions, ModelOptions)
def export(
    model: AnyModel,
    out: str | PathLike[str],
    *,
    overwrite: bool = False,
    fingerprints: bool = True,
    **settings: Any,
) -> Path:
    """Write `model`, usually a run folder, as .onnx, .pt2 or .safetensors, by the suffix of `out`.

    The file takes any number of images with pixels in [0, 1], and carries the class names and the
    preprocessing. It is written only if its logits match the model's own. It also carries
    a fingerprint of each image that trained the model, unless `fingerprints` is false.
    """
    path, loaded = Path(out).expanduser(), LoadedModel.of(model, settings)
    write = choose("export format", path.suffix.lower(), FORMATS)
    _check_free(path, overwrite)
    with isolated(0, torch.device("cpu")):
        resize = _resize(loaded, stated := ResizeOptions(**ResizeOptions.take(settings)))
        shape = (resize.channels or 3, *resize.sides)
        network = duplicate(loaded.spec.as_saved(shape)).to("cpu", torch.float32).eval()
        images = probe_images(shape)
        preprocessing = loaded.preprocessing_with(models.count_classes(network, images[:2]))
        known = preprocessing.knows_resizing and preprocessing.resize is not None
        known |= bool(stated.resize or stated.crop)
        provenance = _provenance(loaded, fingerprints)
        preprocessing = preprocessing.but(resize=resize, knows_resizing=known)
        metadata = Metadata(preprocessing=preprocessing, provenance=provenance, **_names(loaded))
        try:
            content, run = write(network, torch.zeros(2, *shape), metadata)
            compare(network, run, images)
        except (InputError, TrainingError):
            raise
        except Exception as error:  # each exporter has errors of its own
            raise TrainingError(
                f"This model cannot be written as {path.suffix} for any number of images "
                f"({first_line(error)}). Try another format."
            ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, content)
    for finding in (*provenance.found, *loaded.spec.findings):
        Display().say(f"! {finding}")
    return path


def _check_free(path: Path, overwrite: bool) -> None:
    of_run = path.stem.removesuffix("-live") in RUN_FILES
    if path.is_dir() or (of_run and path.suffix == ".safetensors" and is_run(path.parent)):
        raise InputError(f"{path} is a folder, or one of a run's own files. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or add --overwrite.")


def _provenance(loaded: LoadedModel, fingerprints: bool) -> Provenance:
    provenance = loaded.provenance
    if not fingerprints:
        return provenance.but(fingerprints="", digests=())
    if not provenance.fits_in_a_header:
        raise InputError(
            "The fingerprints of the training images are too many for a file's header. "
            "Add --no-fingerprints, or fingerprints=False."
        )
    return provenance


def _resize(loaded: LoadedModel, stated: ResizeOptions) -> Resize:
    if (resize := overridden(loaded.preprocessing.resize, stated)) is None:
        raise InputError(f"{loaded.name} does not say what images it takes. Give image_size.")
    return resize if resize.channels else resize.but(channels=loaded.spec.channels or 3)


def public_name(loaded: LoadedModel) -> str | None:
    """Return the network's name, unless it reveals a local path."""
    name = loaded.run.config().model if loaded.run else loaded.spec.name
    return name if name and not needs_code(name) and ":/" not in name else None


def _names(loaded: LoadedModel) -> dict[str, str | None]:
    activation = loaded.run.config().activation if loaded.run else loaded.spec.usual_activation
    return {"model": public_name(loaded), "activation": activation}


def probe_images(shape: tuple[int, ...]) -> Tensor:
    """Make random images that range from smooth to grainy."""
    grains = [2 + 3 * step**2 // 4 for step in range(sum(CHECKED_BATCH_SIZES))]
    images = (torch.rand(1, shape[0], grain, grain) for grain in grains)
    return torch.cat([F.interpolate(image, shape[1:], mode="bilinear") for image in images])


@torch.no_grad()
def compare(model: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor) -> None:
    for batch in images.split(CHECKED_BATCH_SIZES):
        doubled = at_least_two(batch)
        expected = logits_in(model(doubled.clone())).reshape(len(doubled), -1)[: len(batch)]
        gap = (run(batch).reshape(expected.shape) - expected).abs().max()
        spread = expected.max() - expected.min() if expected.shape[1] > 1 else expected.abs().max()
        if not gap <= TOLERANCE * spread + 1e-5 * expected.abs().max():
            raise TrainingError(
                f"The exported model's logits differ from the original's by {gap:.2g}, so nothing "
                "was written. If the model is not random, try another format."
            )
