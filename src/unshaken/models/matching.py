"""Find a network's weights among a file's tensors, by the network's own names and shapes."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.errors import InputError, listing
from unshaken.findings import Finding, finding
from unshaken.models.layers import decimals
from unshaken.models.weights import Weights
from unshaken.parsing import LARGEST_SCALING
from unshaken.runtime import load_state

WRAPPER = re.compile(r"(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
BOOKKEEPING = ("num_batches_tracked", "total_ops", "total_params", "position_ids", "n_averaged")
USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights", "module")
_OF_PIXELS = r"(?:(?:new|data|dataset|input|pixel|img|image|channel|rgb|norm\w*?)s?_)?"
STATISTICS = {
    "mean": re.compile(rf"_?{_OF_PIXELS}(?:means?|mu)(?:_tensor)?", re.I),
    "std": re.compile(rf"_?{_OF_PIXELS}(?:stds?|sigma|std_?dev|stdev|sds?)(?:_tensor)?", re.I),
}
MAY_STANDARDISE = re.compile(r"normali[sz]|standardi[sz]|preproc|(?<!running_)mean|std", re.I)


@dataclass(frozen=True)
class Loaded:
    """What came with a network's weights."""

    scaling: dict[str, list[float]] = field(default_factory=dict)
    """The mean and deviation of a standardising layer that was stored beside the network."""
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class _Match:
    """The tensors under one prefix, by the network's names, and what speaks against them."""

    prefix: str
    state: dict[str, Tensor]
    used: set[str]
    faults: list[str]

    @property
    def key(self) -> str:
        return self.prefix.removesuffix(".")


def load_weights(
    weights: Weights, network: nn.Module, new_classes: int | None = None, scaled: bool = False
) -> Loaded:
    """With `new_classes`, a saved head of another size is left out.

    `scaled` says that the standardisation is known, so that the file's is not needed.
    """
    best, *others = _fitting(weights, network, new_classes)
    state = without_other_head(best.state, network, new_classes) if new_classes else best.state
    load_state(network, state)
    found = []
    if rivals := [other.key for other in others if not _same(other.state, best.state)]:
        found.append(_choice(weights, best.key, rivals))
    taken = best.used.union(*(other.used for other in others))
    rest = {name: tensor for name, tensor in _plain(weights).items() if name not in taken}
    return Loaded({} if scaled else _scaling(weights, rest, best.prefix), found)


def saved_classes(weights: Weights, network: nn.Module, its_classes: int) -> int:
    """Return the size of the saved head, given a network that has `its_classes` outputs."""
    state, own = _fitting(weights, network, its_classes)[0].state, network.state_dict()
    sizes = (len(state[key]) for key in _other_heads(state, own, its_classes))
    return next(sizes, its_classes)


def without_other_head(
    tensors: Mapping[str, Tensor], network: nn.Module, classes: int
) -> dict[str, Tensor]:
    """Replace the tensors that differ only in class count with the network's own."""
    own = network.state_dict()
    return {**tensors, **{key: own[key] for key in _other_heads(tensors, own, classes)}}


def published_names(network: nn.Module) -> dict[str, str]:
    """transformers renames layers between releases, and keeps the first names in its files."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    names: dict[str, str] = {}
    for path, layer in network.named_modules():
        if isinstance(layer, library.PreTrainedModel):
            state, inside = layer.state_dict(), f"{path}." if path else ""
            own = {id(tensor): inside + key for key, tensor in state.items()}
            reverted = revert_weight_conversion(layer, dict(state)).items()
            names = {own[id(t)]: inside + key for key, t in reverted if id(t) in own} | names
    return {own: published for own, published in names.items() if own != published}


def _fitting(weights: Weights, network: nn.Module, classes: int | None) -> list[_Match]:
    """Return every set of tensors that fits, with the one to take first."""
    matches = [*_matches(weights, network, classes)]
    fitting = sorted((m for m in matches if not m.faults), key=_preference)
    if fitting and weights.key is not None:
        inside = [m for m in fitting if m.prefix.startswith(f"{weights.key}.")]
        if not (chosen := [m for m in fitting if m.key == weights.key] or inside):
            raise InputError(
                f"{weights.path} has no weights for this model under {weights.key!r}. It has them "
                f"under {listing(repr(m.key) for m in fitting)}."
            )
        return chosen
    if fitting:
        return fitting
    if matches:
        detail = listing(min(matches, key=lambda m: len(m.faults)).faults, 3)
    else:
        ours, theirs = (listing(each, 2) for each in (network.state_dict(), weights.tensors))
        detail = f"the model has {ours or 'no weights'}, and the file has {theirs}"
    raise InputError(
        f"The weights in {weights.path} do not fit this model: {detail}. "
        "Use the network that they were trained in."
    )


def _preference(match: _Match) -> list[int]:
    """The usual keys come first, so that weights go before a copy, an average or a teacher."""
    ranks = {key: rank for rank, key in enumerate(USUAL_KEYS)}
    return [ranks.get(key, len(ranks)) for key in match.prefix.split(".")[:-1]]


def _matches(weights: Weights, network: nn.Module, classes: int | None) -> Iterator[_Match]:
    own, tensors = network.state_dict(), _plain(weights)
    published = published_names(network)
    names = {key: WRAPPER.sub("", published.get(key, key)) for key in own}
    spellings = [names, {key: WRAPPER.sub("", key) for key in own}][: 1 + bool(published)]
    for spelling in spellings:
        # The network may be wrapped too, as by DataParallel.
        for depth in range(_shared_keys(*(n.split(".")[:-2] for n in spelling.values())) + 1):
            wanted = {key: name.split(".", depth)[-1] for key, name in spelling.items()}
            for prefix in _prefixes(tensors, [*wanted.values()]):
                yield _match(prefix, tensors, wanted, own, classes)


def _shared_keys(*paths: list[str]) -> int:
    return len([*takewhile(lambda keys: len({*keys}) == 1, zip(*paths, strict=False))])


def _prefixes(tensors: Mapping[str, Tensor], wanted: list[str]) -> list[str]:
    """Return whatever stands before the network's first or last name."""
    ends = [name for name in wanted if not name.endswith(BOOKKEEPING)]
    found = (
        name.removesuffix(end)
        for name in tensors
        for end in ends[:1] + ends[-1:]
        if f".{name}".endswith(f".{end}")
    )
    return [*dict.fromkeys(found)]


def _match(
    prefix: str,
    tensors: Mapping[str, Tensor],
    wanted: Mapping[str, str],
    own: Mapping[str, Tensor],
    classes: int | None,
) -> _Match:
    inside = {name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
    # Names could once hold dots, so DenseNet's files say norm.1 for norm1.
    undotted = {name.replace(".", ""): name for name in inside - {*wanted.values()}}
    state, used, faults = {}, set(), []
    for key, name in wanted.items():
        if (found := name if name in inside else undotted.get(name.replace(".", ""))) is not None:
            state[key] = tensors[prefix + found]
            used.add(prefix + found)
        elif key.endswith(BOOKKEEPING) or (twin := _tied_to(key, own, wanted, inside)) is not None:
            state[key] = own[key] if key.endswith(BOOKKEEPING) else tensors[f"{prefix}{twin}"]
        else:
            faults.append(f"{key} is missing")
    resized = _other_heads(state, own, classes)
    for key, tensor in state.items():
        known = torch.is_tensor(own[key]) and not nn.parameter.is_lazy(own[key])
        if known and key not in resized and _shape(tensor) != _shape(own[key]):
            faults.append(f"{key} has shape {tuple(tensor.shape)}, not {tuple(own[key].shape)}")
    extra = (name for name in sorted(inside) if prefix + name not in used)
    faults += [
        f"the model has no {name}"
        for name in extra
        if not name.endswith(BOOKKEEPING) and not _statistic(name, tensors[prefix + name])
    ]
    return _Match(prefix, state, used, faults)


def _tied_to(
    key: str, own: Mapping[str, Tensor], wanted: Mapping[str, str], inside: set[str]
) -> str | None:
    """A file may hold a weight that several layers share under only one of its names."""
    if not torch.is_tensor(own[key]) or nn.parameter.is_lazy(own[key]) or own[key].is_meta:
        return None
    tied = (k for k, v in own.items() if torch.is_tensor(v) and v.is_set_to(own[key]))
    return next((wanted[k] for k in tied if wanted[k] in inside), None)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape) or (1,)  # early releases of PyTorch had no scalars


def _other_heads(
    tensors: Mapping[str, Tensor], own: Mapping[str, Tensor], classes: int | None
) -> list[str]:
    return [
        key
        for key, tensor in tensors.items()
        if classes
        and torch.is_tensor(own.get(key))
        and own[key].shape[:1] == (classes,) != tensor.shape[:1]
        and own[key].shape[1:] == tensor.shape[1:]
    ]


def _plain(weights: Weights) -> dict[str, Tensor]:
    """The file's tensors, under names that do not depend on what wrote it."""
    renamed = weights.outputs.published_names
    return {WRAPPER.sub("", renamed.get(name, name)): t for name, t in weights.tensors.items()}


def _same(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    pairs = ((ours[key], theirs[key]) for key in ours if not key.endswith(BOOKKEEPING))
    return all(torch.equal(a, b) for a, b in pairs if torch.is_tensor(a))


def _choice(weights: Weights, taken: str, rivals: list[str]) -> Finding:
    return finding(
        "several-weights",
        f"{weights.path.name} holds different weights for this network under "
        f"{listing(map(repr, [taken, *rivals]))}. The first were taken. To take others, write "
        f"{weights.path.name}:{rivals[0]} as the weights.",
    )


def _statistic(name: str, tensor: Any) -> str | None:
    """Return "mean" or "std" if the tensor holds that for each channel of an image."""
    if not _is_per_channel(tensor):
        return None
    last = name.rpartition(".")[2]
    return next((key for key, pattern in STATISTICS.items() if pattern.fullmatch(last)), None)


def _is_per_channel(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel() in (1, 3)


def _scaling(weights: Weights, rest: Mapping[str, Tensor], prefix: str) -> dict[str, list[float]]:
    """Read the standardising layer that lies nearest to the network."""
    # A lone number far from the network is a result of training, such as a mean loss.
    near = prefix.removesuffix(".").rpartition(".")[0]
    nearby = {
        name: tensor
        for name, tensor in rest.items()
        if torch.is_tensor(tensor) and (tensor.ndim or (name.startswith(near) and near))
    }
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in nearby.items():
        if key := _statistic(name, tensor):
            layers.setdefault(name.rpartition(".")[0], {})[key] = tensor
    whole = [place for place, layer in layers.items() if layer.keys() == STATISTICS.keys()]
    if whole:
        keys = prefix.split(".")
        layer = layers[max(whole, key=lambda at: (_shared_keys(at.split("."), keys), -len(at)))]
        unit = 255 if max(map(torch.max, layer.values())) > LARGEST_SCALING else 1
        return {key: decimals(tensor / unit) for key, tensor in layer.items()}
    small = (name for name, tensor in nearby.items() if tensor.numel() in (3, 9))
    if unclear := [name for name in small if MAY_STANDARDISE.search(name)]:
        raise InputError(
            f"Beside the network, {weights.path} holds {listing(unclear)}, which may standardise "
            "its input in a way that is not known. Give mean and std: 0 and 1, if it does not."
        )
    return {}
