"""Shrink a study: the images by `scale`, and the epochs and network width by its square root."""

import math
import re

from unshaken.attacks import Attack
from unshaken.config import Config
from unshaken.data.named import Extent
from unshaken.models.catalogue import can_narrow
from unshaken.studies.format import Measure, merged
from unshaken.training.method_choice import method_of

MIN_IMAGES = 16
FULL_ATTACKS_FROM = 0.1  # below this scale, attacks are shortened too
TINY_WIDTH = 0.25  # below this width, depth dominates the time, so the depth is reduced too


def description(scale: float) -> str:
    attacks = "fewer restarts" if scale >= FULL_ATTACKS_FROM else "shortened attacks"
    return (
        f"Reduced scale {scale:g}: {100 * scale:.3g}% of the images, about {math.sqrt(scale):.0%} "
        f"of the epochs and of each network's width, and {attacks}. These figures are not "
        "comparable with the published ones."
    )


def scaled_config(config: Config, extent: Extent, scale: float) -> Config:
    if scale == 1:
        return config
    root, method = math.sqrt(scale), method_of(config)
    on_test = config.select_on == "test"
    val_images = method.selection.images or (extent.test if on_test else 1000)
    large = config.data.startswith("imagenet") and not config.image_size
    return config.but(
        model=config.model and _narrower(config.model, root, keep=bool(config.weights)),
        limit=_fewer(config.limit or extent.training, scale),
        val=_fewer(config.val, scale) if isinstance(config.val, int) else config.val,
        epochs=None if config.minutes else max(1, round(method.epochs * root)),
        minutes=config.minutes and config.minutes * scale,
        image_size=32 * math.ceil(extent.shape[1] * root / 32) if large else config.image_size,
        parts=merged(config.parts, {"selection": {"images": _fewer(val_images, scale)}}),
    )


def scaled_measure(measure: Measure, extent: Extent, scale: float) -> Measure:
    if scale == 1 or measure.metric:
        return measure
    options = dict(measure.options)
    if measure.attack and isinstance(attack := measure.suite(measure.source), Attack):
        options["restarts"] = math.ceil(attack.restarts * scale)
        for key in "steps", "directions":
            if (count := getattr(attack, key, None)) and scale < FULL_ATTACKS_FROM:
                options[key] = math.ceil(count * scale / FULL_ATTACKS_FROM)
    return measure.but(limit=_fewer(measure.limit or extent.test, scale), options=options)


def _fewer(count: int, scale: float) -> int:
    return max(MIN_IMAGES, round(count * scale))


def _narrower(model: str, share: float, keep: bool) -> str:
    """Name a narrower version of the model, unless it is pretrained or the user's own."""
    if keep or "-x0." in model:
        return model
    if re.fullmatch(r"alexnet|imagenet-resnet\d+", model):
        return "small-cnn" if share < TINY_WIDTH else model
    if share < TINY_WIDTH:
        model = re.sub(r"^wrn-\d+", "wrn-10", model)
    width = min(max(round(share, 2), 0.01), 0.99)
    return f"{model}-x{width}" if can_narrow(model) and ":" not in model else model
