"""Open a teacher, and fit it to the student's images and classes."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.config import FROM_PYTHON, Config, ModelOptions
from unshaken.data import Images, Resize, as_floats
from unshaken.errors import InputError
from unshaken.evaluation.logit_reader import LogitReader
from unshaken.evaluation.repairs import Repair, RepairingMode
from unshaken.models import Provenance
from unshaken.models.adapters import as_module
from unshaken.models.class_order import labelled_for
from unshaken.runs.loaded_model import LoadedModel
from unshaken.runs.loading import needs_code
from unshaken.runtime import Network, Runtime, duplicate, evaluation_mode, isolated
from unshaken.runtime.hardware import at_least_two, call_model

UNKNOWN_LOGIT = -1e4  # of a class that the teacher lacks; an infinity would make the KL NaN


@dataclass(frozen=True)
class Teacher:
    network: Network
    provenance: Provenance
    """The student learns something of every image that the teacher has seen."""
    settings: dict[str, str | None]
    """How a config names it."""


class Fitted(nn.Module):
    """Resizes the student's images for the teacher, and gives logits for the student's classes."""

    outputs: Tensor | None

    def __init__(self, teacher: nn.Module, resize: Resize | None = None) -> None:
        super().__init__()
        self.teacher, self.resize = teacher, resize
        self.register_buffer("outputs", None)
        self._reader: LogitReader | None = None

    def forward(self, images: Tensor) -> Tensor:
        images = self.resize.batch(images) if self.resize else images
        self._reader = self._reader or self._examine(images)
        output = call_model(self.teacher, images).to(images.dtype)
        logits = self._reader.logits(output.detach(), {}, len(images))
        if self.outputs is None:
            return logits
        return logits[:, self.outputs].masked_fill(self.outputs < 0, UNKNOWN_LOGIT)

    def _examine(self, images: Tensor) -> LogitReader:
        """Find out whether the teacher returns probabilities, which needs full precision."""
        watched = RepairingMode(Repair.NONE, images)
        with isolated(0, images.device), watched:
            output = call_model(self.teacher, images[:2].detach().requires_grad_().clone())
        return LogitReader(LogitReader.of(output, watched.seen, len(images[:2])).squashed_by)


def open_teacher(
    config: Config,
    given: nn.Module | None,
    trust: bool,
    images: Images,
    example: Tensor,
    classes: int,
) -> Teacher | None:
    """`example` is two images as the student takes them, and `classes` counts its outputs."""
    if given is not None and not callable(given):
        raise InputError(f"teacher must be an nn.Module or a name, not {type(given).__name__}.")
    if (model := config.teacher if given is None else duplicate(as_module(given))) is None:
        if config.teacher_weights:
            raise InputError("teacher_weights needs the network that they fit, as teacher.")
        return None
    weights = config.teacher_weights and str(Path(config.teacher_weights).expanduser().resolve())
    loaded = LoadedModel(model, ModelOptions(weights=weights, trust=trust))
    if loaded.run and needs_code(name := loaded.run.config().model):
        raise InputError(
            f"The network of the teacher is {name}, and opening a run never runs code that it "
            f"names. Give FILE.py:CALLABLE as teacher, and {loaded.run.weights('best')} as "
            "teacher_weights."
        )
    try:
        with isolated(0, example.device):
            fitted = _fitted(loaded, images, example, classes)
            runtime = Runtime.tuned(fitted, example, config.precision)
    except InputError as error:
        raise InputError(f"teacher: {error}") from None
    if isinstance(model, str):
        name = str(loaded.run.path.resolve()) if loaded.run else models.portable_name(model)
    settings = {
        "teacher": name if isinstance(model, str) else FROM_PYTHON,
        "teacher_weights": weights,
    }
    network = Network(fitted.eval(), replace(runtime, micro_batch_size=config.micro_batch_size))
    return Teacher(network, loaded.provenance, settings)


def _fitted(loaded: LoadedModel, images: Images, example: Tensor, classes: int) -> Fitted:
    wanted = loaded.preprocessing.resize or Resize(
        size=images.shape[1:], channels=loaded.spec.channels
    )
    if (wanted.channels or images.shape[0]) < images.shape[0]:
        raise InputError("It takes grey images, and these are in colour.")
    # The student's images are cropped already, so the teacher sees the whole of them.
    resize = Resize(size=wanted.sides, channels=wanted.channels, stretch=True)
    teacher = loaded.spec.as_saved(tuple(resize.batch(example).shape[1:]))
    for weight in teacher.to(example.device, example.dtype).parameters():
        weight.requires_grad_(False)
    fitted = Fitted(teacher, resize)
    known = models.count_classes(fitted, example)

    def predict(pixels: Tensor) -> Tensor:
        batch = at_least_two(as_floats(pixels, example.dtype).to(example.device))
        with evaluation_mode(fitted):
            return Runtime(example.device).forward(fitted, batch)[: len(pixels)].argmax(1)

    if images.class_names is None and known != classes:
        raise InputError(f"It has {known} classes, and the model in training {classes}.")
    theirs = labelled_for(
        predict, images, loaded.preprocessing_with(known), known, None, False, False
    )
    theirs.check_labels(known, "it")
    if known != classes or not torch.equal(theirs.labels, images.labels):
        outputs = torch.full((classes,), -1).index_put_((images.labels,), theirs.labels)
        fitted.outputs = outputs.to(example.device)
    return fitted
