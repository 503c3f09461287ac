"""Load the models that are named torchvision:NAME."""

import warnings
from typing import Any

from torch import nn

from unshaken.errors import unknown
from unshaken.models.hubs.base import UNTRAINED, BuildRequest, ModelCard
from unshaken.models.hubs.processor import Processor, plain_resize
from unshaken.models.matching import without_other_head
from unshaken.runtime import load_state


class Torchvision:
    """This hub loads torchvision's classifiers, with their default or named weights."""

    def card(self, name: str) -> ModelCard:
        weights = self._weights(name)
        steps = weights.transforms()
        label, side = f"torchvision:{name}", steps.crop_size[0]
        plain = plain_resize(label, (side, side), 3, steps.interpolation.value)
        processor = Processor(label, steps, 3, (*steps.mean, *steps.std))
        resize = plain.but(kept=side / steps.resize_size[0])
        return processor.card([resize], weights.meta["categories"])

    def build(self, name: str, request: BuildRequest) -> nn.Module:
        from torchvision.models import get_model

        weights, network = self._weights(name), name.partition(".")[0]
        options: dict[str, Any] = {
            "num_classes": request.classes or len(weights.meta["categories"])
        }
        if network.startswith("vit_"):
            options["image_size"] = request.shape[1]
        if network in ("googlenet", "inception_v3"):  # as get_model sets them for trained weights
            options |= {"transform_input": True, "init_weights": not request.trained}
        model = get_model(network, **options)
        if request.trained:
            # Only torchvision's own builder knows the old names and versions in its files.
            heads = {"aux_logits": True} if "transform_input" in options else {}
            with warnings.catch_warnings(action="ignore"):
                state = get_model(network, weights=weights, **heads).state_dict()
            load_state(model, without_other_head(state, model, options["num_classes"]))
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
