"""Keep our calls and the caller's random state, modes and buffers from affecting each other."""

import copy
import hashlib
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unshaken.runtime import fused


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators, enable gradients and disable autocast. Restore them afterwards."""
    before, autocasting = random_state(device), torch.is_autocast_enabled(device.type)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            # An autocast block of ours would keep a model's own from ever clearing its cache.
            torch.set_autocast_enabled(device.type, False)
            reseed(seed, device)
            yield
    finally:
        torch.set_autocast_enabled(device.type, autocasting)
        set_random_state(before, device)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reseed(seed: int, device: torch.device) -> None:
    """Seed every generator that a model may draw from. `isolated` has made `device` current."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_for(*place: object) -> int:
    """Derive an independent seed for a place in a run, such as one step on one process."""
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:7])


def random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "device" in state and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, then give each of its layers its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules() if hasattr(layer, "training")]
    try:
        if modes:  # frozen TorchScript has none
            model.eval()
        yield
    finally:
        for layer, training in modes:  # through train(), which a layer may override; parents first
            if layer.training != training:
                layer.train(training)


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo whatever passes in the block do to running statistics and other buffers."""
    buffers = list(model.buffers())
    kept = list(zip(buffers, fused.clones(buffers), strict=True))
    try:
        yield
    finally:
        for buffer, values in kept:
            if buffer.shape != values.shape:
                buffer.data = values
        fused.copy((buffer.data, values) for buffer, values in kept)


def duplicate(model: nn.Module) -> nn.Module:
    """Deep-copy a model, including those that `copy.deepcopy` mishandles."""
    # The old weight_norm keeps a computed weight, which cannot be copied with its graph.
    held = (value for layer in model.modules() for value in vars(layer).values())
    memo = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    with torch.no_grad():  # or TorchScript's copied parameters would hang on the originals
        clone = copy.deepcopy(model, memo)
    for original, copied in zip(model.parameters(), clone.parameters(), strict=True):
        if copied.requires_grad != original.requires_grad:
            copied.requires_grad_(original.requires_grad)
    return clone


def load_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load a plain dict. Some layers, such as MNASNet, ask a state dict for its version."""
    state: Any = OrderedDict(tensors)
    state._metadata = getattr(model.state_dict(), "_metadata", {})
    model.load_state_dict(state)
