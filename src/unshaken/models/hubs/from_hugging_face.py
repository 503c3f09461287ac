"""hf:NAME."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from unshaken.data import Framing
from unshaken.errors import InputError
from unshaken.models.hubs.base import UNTRAINED, Blueprint, Card, Order
from unshaken.models.intake import Intake

RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


class HuggingFace:
    def card(self, name: str) -> Card:
        from transformers import AutoConfig, AutoImageProcessor

        name = name.removesuffix(UNTRAINED)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        steps = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        if (
            not steps.get("do_rescale", True)
            or abs(255 * steps.get("rescale_factor", 1 / 255) - 1) > 1e-6
        ):
            raise InputError(
                f"hf:{name} scales its pixels in a way of its own. Wrap it in a module that takes "
                "pixels from 0 to 1, and pass that."
            )
        names = [config.id2label[number] for number in range(config.num_labels)]
        intake = Intake(
            framing=self._framing(steps, getattr(config, "num_channels", 3)),
            class_names=None if names[0] == "LABEL_0" else names,
            synonyms=True,
        )
        scaled = steps.get("do_normalize", False)
        mean, std = (steps["image_mean"], steps["image_std"]) if scaled else ((0,), (1,))
        return Card(tuple(mean), tuple(std), intake, _only_structure(config.to_dict()))

    def build(self, name: str, order: Order) -> nn.Module:
        from transformers import AutoConfig
        from transformers import AutoModelForImageClassification as Classifier

        settings = _only_structure(order.blueprint or self.card(name).blueprint or {})
        config = AutoConfig.for_model(
            **settings | ({"num_labels": order.classes} if order.classes else {})
        )
        if not order.trained:
            return Classifier.from_config(config, trust_remote_code=False).float()
        with _without_chatter():
            model, outcome = Classifier.from_pretrained(
                name,
                **({"config": config, "ignore_mismatched_sizes": True} if order.classes else {}),
                trust_remote_code=False,
                output_loading_info=True,
            )
        if not order.classes and outcome["missing_keys"]:
            raise InputError(f"hf:{name} has no trained classifier. Fine-tune it first.")
        return model.float()

    def _framing(self, steps: dict[str, Any], channels: int) -> Framing:
        size, crop = steps["size"], steps.get("do_center_crop") and steps.get("crop_size")
        resized = size.get("shortest_edge") or size["height"]
        kept = crop["height"] / resized if crop else steps.get("crop_pct", 1)
        sides = crop or size
        whole = "crop_pct" in steps and resized >= 384  # ConvNeXt's rule
        return Framing(
            size=(sides.get("height") or resized, sides.get("width") or resized),
            channels=channels,
            kept=1 if whole else min(1, kept),
            stretch=whole or not size.get("shortest_edge"),
            interpolation=RESAMPLING.get(steps.get("resample", 2), "bilinear"),
        )


@contextmanager
def _without_chatter() -> Iterator[None]:
    """transformers would draw a bar, and warn about the head that was replaced on purpose."""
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
    """Without labels, and without the keys that can make transformers fetch and run code."""
    unwanted = (
        "auto_map",
        "implementation",
        "kernel_config",
        "quantization",
        "id2label",
        "label2id",
    )
    return {
        key: _only_structure(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_") and not any(word in str(key) for word in unwanted)
    }
