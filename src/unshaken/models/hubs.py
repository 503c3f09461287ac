"""Pretrained networks, named as timm:NAME, torchvision:NAME or hf:NAME."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from unshaken.data import Framing
from unshaken.errors import InputError, first_line, require, unknown
from unshaken.models.intake import Intake
from unshaken.models.layers import Shape
from unshaken.models.weights import without_other_head

UNTRAINED = ".untrained"
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers

Blueprint = dict[str, Any]
"""What rebuilds a network without a connection, where its name is not enough."""


@dataclass(frozen=True)
class Card:
    """What the publisher says about a network's input and output."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    intake: Intake
    blueprint: Blueprint | None = None


class Hub(Protocol):
    def card(self, name: str) -> Card: ...

    def build(
        self,
        name: str,
        shape: Shape,
        classes: int | None,
        trained: bool,
        blueprint: Blueprint | None,
    ) -> nn.Module:
        """With a new head if `classes` is given and differs from its own."""


class Timm:
    def card(self, name: str) -> Card:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if ":" not in name and not timm.is_model(name):
            raise unknown("timm model", name, [*timm.list_pretrained(), *timm.list_models()])
        with torch.device("meta"):
            settings: Any = timm.create_model(name.removesuffix(UNTRAINED)).pretrained_cfg
        channels, *sides = settings["input_size"]
        framing = Framing(
            size=sides,
            channels=channels,
            kept=min(1, settings["crop_pct"]),
            stretch=settings.get("crop_mode") == "squash",
            interpolation=settings["interpolation"],
        )
        names = settings.get("label_names")
        if not names and (subset := infer_imagenet_subset(settings)):
            names = ImageNetInfo(subset).label_descriptions()
        intake = Intake(framing=framing, class_names=names or None, synonyms=True)
        return Card(settings["mean"], settings["std"], intake)

    def build(
        self,
        name: str,
        shape: Shape,
        classes: int | None,
        trained: bool,
        blueprint: Blueprint | None,
    ) -> nn.Module:
        import timm

        name = name.removesuffix(UNTRAINED)
        known = None if ":" in name else timm.get_pretrained_cfg(name)
        options = {"img_size": shape[1:]} if known and known.fixed_input_size else {}
        return timm.create_model(name, trained, num_classes=classes, **options)


class Torchvision:
    def card(self, name: str) -> Card:
        weights = self._weights(name)
        steps = weights.transforms()
        framing = Framing(
            size=steps.crop_size[0],
            channels=3,
            kept=steps.crop_size[0] / steps.resize_size[0],
            interpolation=steps.interpolation.value,
        )
        intake = Intake(framing=framing, class_names=weights.meta["categories"], synonyms=True)
        return Card(tuple(steps.mean), tuple(steps.std), intake)

    def build(
        self,
        name: str,
        shape: Shape,
        classes: int | None,
        trained: bool,
        blueprint: Blueprint | None,
    ) -> nn.Module:
        from torchvision.models import get_model

        weights, network = self._weights(name), name.partition(".")[0]
        options: dict[str, Any] = {"num_classes": classes or len(weights.meta["categories"])}
        if network.startswith("vit_"):
            options["image_size"] = shape[1]
        if network in ("googlenet", "inception_v3"):  # as get_model sets them for trained weights
            options |= {"transform_input": True, "init_weights": not trained}
        model = get_model(network, **options)
        if trained:
            state = weights.get_state_dict(check_hash=True, weights_only=True)
            model.load_state_dict(without_other_head(state, model, options["num_classes"]))
        return model

    def _weights(self, name: str) -> Any:
        from torchvision import models

        network, _, tag = name.removesuffix(UNTRAINED).partition(".")
        if network not in (classifiers := models.list_models(models)):
            raise unknown("torchvision model", network, classifiers)
        choices = models.get_model_weights(network).__members__
        if (tag := tag.upper() or "DEFAULT") not in choices:
            raise unknown(f"weights for {network}:", tag, choices)
        return choices[tag]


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

    def build(
        self,
        name: str,
        shape: Shape,
        classes: int | None,
        trained: bool,
        blueprint: Blueprint | None,
    ) -> nn.Module:
        from transformers import AutoConfig
        from transformers import AutoModelForImageClassification as Classifier

        settings = _only_structure(blueprint or self.card(name).blueprint or {})
        config = AutoConfig.for_model(**settings | ({"num_labels": classes} if classes else {}))
        if not trained:
            return Classifier.from_config(config, trust_remote_code=False).float()
        with _without_chatter():
            model, outcome = Classifier.from_pretrained(
                name,
                **({"config": config, "ignore_mismatched_sizes": True} if classes else {}),
                trust_remote_code=False,
                output_loading_info=True,
            )
        if not classes and outcome["missing_keys"]:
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


HUBS: dict[str, tuple[Hub, str]] = {
    "timm": (Timm(), "timm"),
    "torchvision": (Torchvision(), "torchvision"),
    "hf": (HuggingFace(), "transformers"),
}


def names_hub(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in HUBS


@contextmanager
def consulting(name: str) -> Iterator[tuple[Hub, str]]:
    """The hub and its own name for the network. Any failure in the block is explained."""
    prefix, _, rest = name.partition(":")
    hub, package = HUBS[prefix]
    require(package, prefix)
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            yield hub, rest
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for a bad name or no connection
        raise InputError(
            f"Could not get {name} ({first_line(error)}). Check the name and the connection. "
            f"Without one, pass a weights file too, or write {name}{UNTRAINED}."
        ) from None
