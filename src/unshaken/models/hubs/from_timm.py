"""Load the models that are named timm:NAME."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from unshaken.data import Resize
from unshaken.errors import unknown
from unshaken.models.hubs.base import UNTRAINED, BuildRequest, ModelCard
from unshaken.models.hubs.processor import Processor, cropping, plain_resize


class Timm:
    """This hub loads timm's models, from its registry or a repository."""

    def card(self, name: str) -> ModelCard:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config

        if ":" not in name and not timm.is_model(name):
            raise unknown("timm model", name, [*timm.list_pretrained(), *timm.list_models()])
        with torch.device("meta"):
            settings: Any = timm.create_model(name.removesuffix(UNTRAINED)).pretrained_cfg
        names = settings.get("label_names")
        if not names and (subset := infer_imagenet_subset(settings)):
            names = ImageNetInfo(subset).label_descriptions()
        return timm_card(f"timm:{name}", resolve_data_config(pretrained_cfg=settings), names)

    def build(self, name: str, request: BuildRequest) -> nn.Module:
        import timm

        name = name.removesuffix(UNTRAINED)
        known = None if ":" in name else timm.get_pretrained_cfg(name)
        options = {"img_size": request.shape[1:]} if known and known.fixed_input_size else {}
        return timm.create_model(name, request.trained, num_classes=request.classes, **options)


def timm_card(name: str, steps: dict[str, Any], class_names: list[str] | None) -> ModelCard:
    """Read timm's data config, which transformers also uses for the timm models that it wraps."""
    from timm.data import create_transform

    def process(image: Any) -> torch.Tensor:
        return create_transform(**steps)(image / 255 if torch.is_tensor(image) else image)

    processor = Processor(name, process, steps["input_size"][0], (*steps["mean"], *steps["std"]))
    return processor.card(_possible_resizes(name, steps), class_names)


def _possible_resizes(name: str, steps: dict[str, Any]) -> Iterator[Resize]:
    channels, height, width = steps["input_size"]
    kept, mode = steps["crop_pct"], steps["crop_mode"]
    resize = plain_resize(name, (height, width), channels, steps["interpolation"])
    resized = math.floor(height / kept), math.floor(width / kept)
    if mode == "squash":
        resize = resize.but(stretch=True)
    elif mode == "border":
        fill = [round(255 * mean) for mean in steps["mean"]]
        resize = resize.but(fit="inside", fill=fill, size_rounding="nearest")
    elif resized[0] != resized[1]:
        resize = resize.but(size_rounding="nearest")
    # The published share comes first, since it also holds at other image sizes.
    yield cropping(resize, (kept, kept))
    yield cropping(resize, (height / resized[0], width / resized[1]))
    # For a crop that is not square, older releases of timm ignore the stated interpolation.
    yield cropping(resize.but(interpolation="bilinear"), (kept, kept))
