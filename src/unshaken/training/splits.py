"""Read a run's data, and part it into images to train on, to choose with, and to keep for later."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from unshaken.data import Images, Source, open_data
from unshaken.data.augment import FROM_FILES
from unshaken.data.holdout import first_of_each_class, hold_out, usual_validation_size
from unshaken.data.labels import numbered_like
from unshaken.errors import InputError
from unshaken.runs import Config
from unshaken.runs.config import FROM_PYTHON
from unshaken.runs.folder import intake_of

Load = Callable[..., Images]
"""Checks the files behind images, and with `keep` keeps them decoded."""


@dataclass(frozen=True)
class Splits:
    everything: Images
    """The data's training split, before any of it is held out."""
    training: Images
    validation: Images
    test: Images | None
    val: float | str | None
    """How a config names the validation images."""

    def check(self, classes: int) -> None:
        for images in filter(None, (self.everything, self.validation, self.test)):
            images.check_labels(classes)

    def hashes(self) -> dict[str, str]:
        parts = {"data": self.everything, "val": self.validation, "test": self.test}
        return {name: images.digest() for name, images in parts.items() if images}


def split(source: Source, everything: Images, config: Config, given: Any, load: Load) -> Splits:
    if len(everything.labels.unique()) < 2:
        raise InputError("All training images have the same label. Give at least two classes.")

    everything = load(everything, keep=config.augment != FROM_FILES).packed()

    def beside(images: Images, keep: bool, origin: Source = source) -> Images:
        if images.shape != everything.shape:
            raise InputError(
                f"The training images have shape {everything.shape}, but the validation or test "
                f"images have {images.shape}. Resize them to one size, or set image_size."
            )
        return load(numbered_like(images, everything, origin.numbered), keep=keep)

    training, test, on_test = everything, None, config.select_on == "test"
    if source.has_test_split:
        if config.test:
            raise InputError(f"{source.name} has its own test split, so leave `test` out.")
        test = beside(source.testing(), on_test)
    elif on_test:
        raise InputError('select_on="test" needs data with a test split. Leave it out.')
    elif config.test:
        training, test = hold_out(everything, config.test)

    val: Any = None
    if test and on_test:
        validation = test
    elif given is not None or isinstance(config.val, str):
        other = open_data(config.val if given is None else given)
        if other.name is not None and other.name == source.name:
            raise InputError(
                "val names the training data. Leave it out, or give a number of images to hold out."
            )
        other = intake_of(everything.shape, source.framing, None).frame(other, None, None)
        validation = beside(other.first_of("val", "test", "all", "train"), True, other)
        if (
            test
            and torch.isin(validation.fingerprints(), test.fingerprints()).sum()
            > len(validation) / 2
        ):
            raise InputError(
                "val holds the test images, and images that choose the checkpoint cannot give the "
                'verdict. Leave val out, or set select_on to "test", which labels the result.'
            )
        val = other.name or FROM_PYTHON
    elif config.val is None and {"val", "test"} <= source.splits.keys():
        validation = beside(source.first_of("val"), True)
    else:
        val = config.val or source.usual.get("val") or usual_validation_size(len(training))
        training, validation = hold_out(training, val)
    if config.limit and config.limit < len(training):
        training = training.select(first_of_each_class(training.labels, config.limit))
    return Splits(everything, training, validation, test, val)
