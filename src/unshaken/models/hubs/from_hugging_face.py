"""Load the models that are named hf:NAME."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor, nn

from unshaken.data import Resize
from unshaken.errors import InputError
from unshaken.models.hubs.base import UNTRAINED, Blueprint, BuildRequest, ModelCard
from unshaken.models.hubs.from_timm import timm_card
from unshaken.models.hubs.processor import Processor, cropping, plain_resize, refusal

RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
USUAL_SHARE = 224 / 256  # some processors crop to this without a setting that says so
CODE_KEYS = ("auto_map", "implementation", "kernel_config", "quantization")
LABEL_KEYS = ("id2label", "label2id")


class HuggingFace:
    """This hub loads transformers classifiers, and never runs a repository's own code."""

    def card(self, name: str) -> ModelCard:
        from transformers import AutoImageProcessor

        config = _config(name)
        theirs = AutoImageProcessor.from_pretrained(
            name.removesuffix(UNTRAINED), trust_remote_code=False
        )
        labels = [config.id2label[number] for number in range(config.num_labels)]
        names = None if labels[0] == "LABEL_0" else labels
        if steps := getattr(theirs, "data_config", None):
            card = timm_card(f"hf:{name}", steps, names)
        else:
            card = _card(f"hf:{name}", theirs, getattr(config, "num_channels", 3), names)
        return replace(card, blueprint=_only_structure(config.to_dict()))

    def build(self, name: str, request: BuildRequest) -> nn.Module:
        from transformers import AutoConfig
        from transformers import AutoModelForImageClassification as Classifier

        settings = _only_structure(request.blueprint or _config(name).to_dict())
        config = AutoConfig.for_model(
            **settings | ({"num_labels": request.classes} if request.classes else {})
        )
        if not request.trained:
            return Classifier.from_config(config, trust_remote_code=False).float()
        with _quietly():
            model, outcome = Classifier.from_pretrained(
                name,
                **({"config": config, "ignore_mismatched_sizes": True} if request.classes else {}),
                trust_remote_code=False,
                output_loading_info=True,
            )
        if not request.classes and outcome["missing_keys"]:
            raise InputError(f"hf:{name} has no trained classifier. Fine-tune it first.")
        return model.float()


def _config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(name.removesuffix(UNTRAINED), trust_remote_code=False)


def _card(name: str, theirs: Any, channels: int, class_names: list[str] | None) -> ModelCard:
    steps = theirs.to_dict()
    if {"AutoImageProcessor", "AutoFeatureExtractor"} & set(steps.get("auto_map") or ()):
        # transformers has put one of its own classes in the place of the repository's.
        raise refusal(name, "is code in its repository, which is never run")
    if (steps.get("size") or {}).get("longest_edge"):  # it may show only on a panorama
        raise refusal(name, "limits a picture's longer side (longest_edge)")

    def process(image: Any) -> Tensor:
        layout = {"input_data_format": "channels_first"} if isinstance(image, Tensor) else {}
        inputs = theirs(image, return_tensors="pt", **layout)
        if "pixel_values" not in inputs:
            raise refusal(name, f"gives {' and '.join(inputs)}, not an image")
        return inputs["pixel_values"][0]

    stated = np.hstack([steps.get("image_mean") or 0, steps.get("image_std") or 1]).tolist()
    processor = Processor(name, process, channels, stated)
    plain = plain_resize(name, processor.sides(), channels, _interpolation(theirs))
    if getattr(theirs, "backend", None) != "pil":
        plain = plain.but(library="torch")
    return processor.card(_possible_resizes(plain, steps), class_names)


def _interpolation(theirs: Any) -> str:
    stated = getattr(theirs, "resample", None)
    stated = getattr(stated, "value", stated)
    return RESAMPLING[stated] if isinstance(stated, int) else stated or "bilinear"


def _possible_resizes(plain: Resize, steps: dict[str, Any]) -> Iterator[Resize]:
    """Yield each resize that the settings could mean, likeliest first. Processors differ."""
    sides = plain.sides
    size = _pair(steps.get("size")) or sides
    shares = [steps.get("crop_pct") or 1, 1, USUAL_SHARE]
    targets = [
        _pair(steps.get("resize_short")),
        *((int(size[0] / share), int(size[1] / share)) for share in shares),
        _pair(steps.get("crop_size")),
    ]
    ways: list[dict[str, Any]] = [
        {"stretch": True},
        {},
        {"size_rounding": "nearest"},
        {"fit": "crop-first"},
    ]
    for target, way in product(dict.fromkeys(filter(None, targets)), ways):
        uncropped = way.get("stretch") and target == sides
        resize = plain.but(**way, corner_rounding="nearest" if uncropped else "down")
        with suppress(InputError):  # a reading that would crop nearly everything
            yield cropping(resize, (sides[0] / target[0], sides[1] / target[1]))


def _pair(size: int | dict[str, int] | None) -> tuple[int, int] | None:
    if not isinstance(size, dict):
        return (size, size) if size else None
    if size.get("height") and size.get("width"):
        return size["height"], size["width"]
    return _pair(size.get("shortest_edge"))


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bar, and its warning about the head that we replaced."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _only_structure(config: Blueprint) -> Blueprint:
    """Drop the labels, and the keys that can make transformers fetch and run code."""
    return {
        key: _only_structure(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_")
        and not any(word in str(key) for word in CODE_KEYS + LABEL_KEYS)
    }
