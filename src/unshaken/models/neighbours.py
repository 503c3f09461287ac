"""What a checkpoint holds beside a network: a standardising layer, or other layers' weights."""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.errors import InputError, listing
from unshaken.findings import Finding, finding
from unshaken.models.layers import decimals
from unshaken.models.weights import Weights
from unshaken.parsing import LARGEST_SCALING

_OF_PIXELS = r"_?(?:(?:new|data|dataset|input|pixel|img|image|channel|rgb|norm\w*?)s?_)?"
STATISTICS = {
    "mean": re.compile(rf"{_OF_PIXELS}(?:means?|mu)(?:_tensor)?", re.I),
    "std": re.compile(rf"{_OF_PIXELS}(?:stds?|sigma|std_?dev|stdev|sds?)(?:_tensor)?", re.I),
}
STANDARDISES = re.compile(r"normali[sz]|standardi[sz]|preproc|scaling", re.I)
OF_TRAINING = re.compile(r"(?:^|[._])(?:criterion|loss|losses|metrics?|acc|accuracy|f1)[._]", re.I)

Scaling = dict[str, list[float]]


def statistic(name: str, tensor: Any) -> str | None:
    """Return "mean" or "std" if the tensor holds that for each channel of an image."""
    if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel() in (1, 3)):
        return None
    last = name.rpartition(".")[2]
    return next((key for key, pattern in STATISTICS.items() if pattern.fullmatch(last)), None)


def is_about_training(name: str) -> bool:
    return bool(OF_TRAINING.search(name))


def neighbours(
    weights: Weights, network: nn.Module, own: Set[str], copies: Set[str], scaled: bool
) -> tuple[Scaling, list[Finding]]:
    """Return the standardisation to apply, and what the user should know.

    `own` names the network's tensors, and `copies` those of every set that fits it. `scaled` says
    that the user has settled the standardisation.
    """
    places = {weights.plain_name(name): place for name, place in weights.places.items()}
    home = places.get(min(own, default=""), ())
    rest = {
        name: tensor
        for name, tensor in weights.plain.items()
        if name not in copies and torch.is_tensor(tensor) and not is_about_training(name)
    }
    beside = {name: tensor for name, tensor in rest.items() if places.get(name, ()) == home}
    # Elsewhere in a checkpoint, a mean is more often a result than a layer.
    elsewhere = {
        name: tensor
        for name, tensor in rest.items()
        if STANDARDISES.search(name) or ("." not in name and tensor.numel() == 3)
    }
    layers = [*_layers(beside), *_layers(elsewhere)]
    unused = beside | {name: t for name, t in elsewhere.items() if STANDARDISES.search(name)}
    unused = {n: t for n, t in unused.items() if not any(n in layer.values() for layer in layers)}
    found = [_left_out(weights, unused, scaled or bool(layers))] if unused else []
    if scaled or not layers or all(_holds(network, rest[name]) for name in layers[0].values()):
        return {}, found
    unit = 255 if max(rest[name].max() for name in layers[0].values()) > LARGEST_SCALING else 1
    applied = finding(
        "stored-standardisation",
        f"{weights.path.name} holds {' and '.join(layers[0].values())} beside the network, so its "
        "input was standardised with them. If it does that itself, give mean 0 and std 1.",
    )
    return {key: decimals(rest[name] / unit) for key, name in layers[0].items()}, [applied, *found]


def _layers(tensors: Mapping[str, Tensor]) -> list[dict[str, str]]:
    """Return the names of each mean and its deviation, the least nested first."""
    found: dict[str, dict[str, str]] = {}
    for name, tensor in tensors.items():
        if key := statistic(name, tensor):
            found.setdefault(name.rpartition(".")[0], {})[key] = name
    return [found[place] for place in sorted(found, key=len) if len(found[place]) == 2]


def _holds(network: nn.Module, values: Tensor) -> bool:
    """Return whether the network has these numbers, and so standardises with them itself."""
    return any(
        each.numel() == values.numel() and each.flatten().allclose(values.flatten().float())
        for each in _constants(network)
    )


def _constants(network: nn.Module) -> Iterator[Tensor]:
    for layer in network.modules():
        named = dict(layer.named_buffers(recurse=False)) | vars(layer)
        for value in (value for name, value in named.items() if "running_" not in name):
            if isinstance(value, Tensor | list | tuple):
                with suppress(TypeError, ValueError, RuntimeError):  # it holds no numbers
                    yield torch.as_tensor(value).detach().float().cpu()


def _left_out(weights: Weights, unused: Mapping[str, Tensor], scaled: bool) -> Finding:
    """Refuse what may be a part of the model: its neighbour in a sequence, or its first step."""

    def may_standardise(name: str, tensor: Tensor) -> bool:
        named = STANDARDISES.search(name) or re.search(r"(?<!running_)mean|\bmu$|\bstd$", name)
        return bool(named) and tensor.numel() > 0

    numbered = [name for name in unused if re.fullmatch(r"(\D[^.]*\.)*\d+\.[^.]+", name)]
    in_sequence = [name for name in numbered if _follows_on(name, weights, unused)]
    doubtful = [name for name, tensor in unused.items() if may_standardise(name, tensor)]
    if weights.key is None and not scaled and (names := in_sequence or doubtful):
        raise InputError(
            f"Beside the network, {weights.path} holds {listing(names, 3)}, which may change its "
            "input or its output. Add those layers to the network. If they only standardise, give "
            "mean and std, and if they are not needed, 0 and 1."
        )
    return finding(
        "unused-weights",
        f"beside the network, {weights.path.name} holds {listing(unused, 3)}, which it has no "
        "place for. If they are a part of the model, add their layers to the network.",
    )


def _follows_on(name: str, weights: Weights, unused: Mapping[str, Tensor]) -> bool:
    """Return whether a numbered layer is in the same sequence as some of the used weights."""
    sequence = re.compile(re.escape(re.sub(r"\d+\.[^.]+$", "", name)) + r"\d+\.")
    return any(sequence.match(other) for other in weights.plain.keys() - unused.keys())
