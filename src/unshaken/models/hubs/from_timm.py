"""timm:NAME."""

from typing import Any

import torch
from torch import nn

from unshaken.data import Framing
from unshaken.errors import unknown
from unshaken.models.hubs.base import UNTRAINED, Card, Order
from unshaken.models.intake import Intake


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

    def build(self, name: str, order: Order) -> nn.Module:
        import timm

        name = name.removesuffix(UNTRAINED)
        known = None if ":" in name else timm.get_pretrained_cfg(name)
        options = {"img_size": order.shape[1:]} if known and known.fixed_input_size else {}
        return timm.create_model(name, order.trained, num_classes=order.classes, **options)
