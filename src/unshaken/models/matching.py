"""Find a network's weights among a file's tensors, by the network's own names and shapes."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.errors import InputError, listing
from unshaken.findings import Finding, finding
from unshaken.models.neighbours import is_about_training, neighbours, statistic
from unshaken.models.weights import WRAPPER, Weights
from unshaken.runtime import duplicate, load_state

BOOKKEEPING = ("num_batches_tracked", "total_ops", "total_params", "position_ids", "n_averaged")
USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights", "module")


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
    extra: list[str]
    """The names under the prefix that the network lacks."""

    @property
    def key(self) -> str:
        return self.prefix.removesuffix(".")


def load_weights(
    weights: Weights, network: nn.Module, new_classes: int | None = None, scaled: bool = False
) -> Loaded:
    """With `new_classes`, a saved head of another size is left out.

    `scaled` says that the standardisation is known, so that the file's is not needed.
    """
    fitting = _fitting(weights, network, new_classes)
    best, *others = _chosen(weights, fitting)
    state = without_other_head(best.state, network, new_classes) if new_classes else best.state
    load_state(network, state)
    copies = set[str]().union(*(match.used for match in fitting))
    copies |= {name for name in weights.plain if name.endswith(BOOKKEEPING)}
    scaling, found = neighbours(weights, network, best.used, copies, scaled)
    if rivals := [other.key for other in others if not _same(other.state, best.state)]:
        found.insert(0, _choice(weights, best.key, rivals))
    return Loaded(scaling, found)


def saved_classes(weights: Weights, network: nn.Module, its_classes: int) -> int:
    """Return the size of the saved head, given a network that has `its_classes` outputs."""
    best, *_ = _chosen(weights, _fitting(weights, network, its_classes))
    state, own = best.state, network.state_dict()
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
    whole = [match for match in matches if not match.faults]
    copies = set[str]().union(*(match.used for match in whole))
    fitting = [m for m in whole if all(m.prefix + name in copies for name in m.extra)]
    if fitting := fitting or [*_by_its_own_hooks(weights, network, matches)]:
        return sorted(fitting, key=_preference)
    if matches:
        closest = min(matches, key=lambda match: len(match.faults) + len(match.extra))
        extra = (f"the model has no {name}" for name in closest.extra)
        detail = listing([*closest.faults, *extra], 3)
    else:
        ours, theirs = (listing(each, 2) for each in (network.state_dict(), weights.tensors))
        detail = f"the model has {ours or 'no weights'}, and the file has {theirs}"
    raise InputError(
        f"The weights in {weights.path} do not fit this model: {detail}. "
        "Use the network that they were trained in."
    )


def _chosen(weights: Weights, fitting: list[_Match]) -> list[_Match]:
    if weights.key is None:
        return fitting
    inside = [match for match in fitting if match.prefix.startswith(f"{weights.key}.")]
    if not (chosen := [match for match in fitting if match.key == weights.key] or inside):
        raise InputError(
            f"{weights.path} has no weights for this model under {weights.key!r}. It has them "
            f"under {listing(repr(match.key) for match in fitting)}."
        )
    return chosen


def _by_its_own_hooks(
    weights: Weights, network: nn.Module, matches: list[_Match]
) -> Iterator[_Match]:
    """A layer may convert the names that it once had, as weight_norm does."""
    for prefix in dict.fromkeys(["", *(match.prefix for match in matches)]):
        inside = {name: t for name, t in weights.plain.items() if name.startswith(prefix)}
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            copy = duplicate(network)
            copy.load_state_dict({name.removeprefix(prefix): t for name, t in inside.items()})
            yield _Match(prefix, copy.state_dict(), {*inside}, [], [])


def _preference(match: _Match) -> list[int]:
    """The usual keys come first, so that weights go before a copy, an average or a teacher."""
    ranks = {key: rank for rank, key in enumerate(USUAL_KEYS)}
    return [ranks.get(key, len(ranks)) for key in match.prefix.split(".")[:-1]]


def _matches(weights: Weights, network: nn.Module, classes: int | None) -> Iterator[_Match]:
    own, tensors = network.state_dict(), weights.plain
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
    """Return whatever stands before the network's first or last names."""
    ends = [name for name in wanted if not name.endswith(BOOKKEEPING)]
    found = (
        name.removesuffix(end)
        for name in tensors
        for end in ends[:3] + ends[-3:]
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
    extra = [
        name
        for name in sorted(inside)
        if prefix + name not in used
        and not (name.endswith(BOOKKEEPING) or is_about_training(name))
        and not statistic(name, tensors[prefix + name])
    ]
    return _Match(prefix, state, used, faults, extra)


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
