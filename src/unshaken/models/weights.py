"""Load a weights file into a model, without running code from it."""

from os import PathLike
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from unshaken.errors import InputError


def read_weights(file: str | PathLike[str]) -> dict[str, torch.Tensor]:
    """Takes safetensors, or a PyTorch state dict, also under the key "state_dict"."""
    path = Path(file)
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check its path.")
    try:
        if path.suffix == ".safetensors":
            weights = load_file(path)
        else:
            weights = torch.load(path, "cpu", weights_only=True)
        return dict(weights.get("state_dict", weights))
    except Exception:  # each kind of damage surfaces as another exception
        raise InputError(
            f"{path} is cut off, or is not a file of weights alone. Download it again, "
            "or save it with torch.save(model.state_dict(), ...)."
        ) from None


def load_weights(model: nn.Module, path: str | PathLike[str]) -> nn.Module:
    weights = read_weights(path)
    if weights.keys() != model.state_dict().keys():  # saved from inside a DataParallel
        weights = {str(key).removeprefix("module."): value for key, value in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise InputError(
            f"The weights in {path} do not fit this model. {detail} "
            "Use the network that they were trained in."
        ) from None
    return model
