"""Work out whether a model orders numeric class names as 0, 1, 2 or as text: 0, 1, 10.

A model does not say which of them it was trained with, but its answers show it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from unshaken.config import ClassOrder
from unshaken.data import Images, as_floats
from unshaken.data.labels import renumbered, used_names
from unshaken.data.sampling import first_of_each_class
from unshaken.errors import InputError
from unshaken.models.classes import Labels, matched
from unshaken.models.inspection import count_classes, parameter_type
from unshaken.models.preprocessing import Preprocessing
from unshaken.models.spec import ModelSpec
from unshaken.runtime import Runtime, evaluation_mode
from unshaken.runtime.hardware import at_least_two
from unshaken.statistics import wins_clearly

MOST_TEST_IMAGES = 256
Predict = Callable[[Tensor], Tensor]
"""A predictor maps stored pixels to the model's class numbers."""


def labelled_for(
    predict: Predict,
    images: Images,
    preprocessing: Preprocessing,
    classes: int,
    given: Labels | ClassOrder | None,
    numbered: bool,
    from_folders: bool,
) -> Images:
    """Relabel the images with the model's class numbers, testing which order it uses."""
    usual = matched(
        images, preprocessing, classes, None if isinstance(given, str) else given, numbered
    )
    if given and given != "text-order":
        return usual
    if images.class_names is None:
        other = _as_names(images, preprocessing)
    else:
        other = None if numbered or preprocessing.class_names else in_text_order(images, classes)
    if other is None or given:
        return other or usual
    if (better := better_fit(predict, usual, other)) is not None:
        return better
    if from_folders and len(images.class_names or ()) == classes:
        raise InputError(
            "The class folders are numbers, and the model's answers do not show in which order it "
            "has them. Give labels: number-order for 0, 1, 2, or text-order for 0, 1, 10, as "
            "torchvision's ImageFolder counts them."
        )
    return usual


def numbered_for_head(
    images: Images, spec: ModelSpec, names: tuple[str, ...] | None, device: torch.device
) -> Images:
    """Relabel training images for a network that keeps its head, whose classes are `names`.

    Classes that it knows keep their outputs. Other classes take them over in order.
    """
    if names:
        known = images.class_names and {*images.class_names} <= {*names}
        return renumbered(images, names) if known else images
    classes = len(images.class_names or ())
    if (other := in_text_order(images, classes)) is None:
        return images
    model = spec.for_training(images.shape, classes)
    dtype = parameter_type(model)

    def predict(pixels: Tensor) -> Tensor:
        batch = as_floats(pixels, dtype).to(device)
        count_classes(model.to(device, dtype), batch[:2])  # which explains a model that cannot run
        with evaluation_mode(model), torch.no_grad():
            return Runtime(device).forward(model, at_least_two(batch))[: len(batch)].argmax(1)

    return better_fit(predict, images, other) or images


def in_text_order(images: Images, classes: int) -> Images | None:
    """Relabel the images as torchvision would. Return None unless the classes are numbers."""
    names = images.class_names or ("",)
    order = tuple(sorted(names if len(names) == classes else map(str, range(classes))))
    if not all(name.isdecimal() for name in names) or not {*used_names(images)} <= {*order}:
        return None
    return renumbered(images, order)


def better_fit(predict: Predict, usual: Images, other: Images) -> Images | None:
    """Return the labelling that the model clearly follows, if any, or `usual` if they agree."""
    disputed = (usual.labels != other.labels).nonzero().squeeze(1)
    if not len(disputed):
        return usual
    rows = disputed[first_of_each_class(usual.labels[disputed], MOST_TEST_IMAGES)]
    answers = torch.cat([predict(block).cpu() for block in usual.select(rows).blocks()])
    ours, theirs = (int((answers == each.labels[rows]).sum()) for each in (usual, other))
    return usual if wins_clearly(ours, theirs) else other if wins_clearly(theirs, ours) else None


def _as_names(images: Images, preprocessing: Preprocessing) -> Images | None:
    """Labels such as 7 may mean the class that the model calls "7", wherever that is."""
    if not preprocessing.class_names:
        return None
    spelt = tuple(map(str, range(int(images.labels.max()) + 1)))
    named = replace(images, class_names=spelt)
    if not {*used_names(named)} <= {*preprocessing.class_names}:
        return None
    return renumbered(named, preprocessing.class_names)
