"""Read a weights file, without running code from it."""

import pickle
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from unshaken.errors import InputError
from unshaken.models.layers import Standardised
from unshaken.models.metadata import Metadata, WeightsMetadata

WRAPPING_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# Left by DataParallel, torch.compile and Lightning modules. Longer ones are tried last.
PREFIXES = ("", "module.", "_orig_mod.", "model.", "module._orig_mod.", "_orig_mod.module.")


@dataclass(frozen=True)
class Weights:
    """This holds the tensors and metadata that were read from a weights file."""

    path: Path
    tensors: dict[str, Tensor]
    """These are the network's own tensors, without our standardising layer."""
    metadata: Metadata = field(default_factory=Metadata)
    outputs: WeightsMetadata = field(default_factory=WeightsMetadata)

    def classes_for(self, network: nn.Module) -> int | None:
        """Return the size of the saved head, if it has the same name as this network's."""
        *_, last = dict(network.named_parameters())
        found = (self.tensors.get(prefix + last) for prefix in PREFIXES)
        return next((len(tensor) for tensor in found if tensor is not None), None)

    def load_into(self, network: nn.Module, new_classes: int | None = None) -> None:
        """Load the tensors. With `new_classes`, a saved head of another size is left out."""
        wanted = network.state_dict().keys()
        tensors = max(
            ({key.removeprefix(p): value for key, value in self.tensors.items()} for p in PREFIXES),
            key=lambda renamed: len(renamed.keys() & wanted),
        )
        if new_classes:
            tensors = without_other_head(tensors, network, new_classes)
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()[:200]
            raise InputError(
                f"The weights in {self.path} do not fit this model. {detail} "
                "Use the network that they were trained in."
            ) from None


def without_other_head(
    tensors: Mapping[str, Tensor], network: nn.Module, classes: int
) -> dict[str, Tensor]:
    """Replace the tensors that differ only in class count with the network's own."""
    heads = {
        key: own
        for key, own in network.state_dict().items()
        if key in tensors
        and own.shape[:1] == (classes,) != tensors[key].shape[:1]
        and own.shape[1:] == tensors[key].shape[1:]
    }
    return {**tensors, **heads}


def read_weights(file: str | PathLike[str]) -> Weights:
    """Read safetensors or a PyTorch state dict, which may be inside a training checkpoint."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check its path.")
    with path.open("rb") as stream:
        start = stream.read(512)
    try:
        saved, header = _read(path, is_safetensors=start[8:9] == b"{")
    except Exception as error:  # each kind of damage surfaces as another exception
        raise InputError(f"{path} {what_is_wrong(start, error)}") from None
    while not _is_state(saved):
        inner = [saved[key] for key in WRAPPING_KEYS if isinstance(saved, Mapping) and key in saved]
        if not (saved := next((each for each in inner if isinstance(each, Mapping)), None)):
            raise InputError(
                f"{path} holds no state dict. Save it with torch.save(model.state_dict(), ...)."
            )
    tensors, scaling = Standardised.take_apart(dict(saved))
    metadata, outputs = (
        Metadata.read(header, path).but(**scaling),
        WeightsMetadata.read(header, path),
    )
    if not metadata.preprocessing.resize:  # it is no export
        metadata = metadata.but(activation=outputs.activation, provenance=outputs.provenance)
    return Weights(path, tensors, metadata, outputs)


def what_is_wrong(start: bytes, error: Exception) -> str:
    """Explain why a model file did not open, given its first bytes."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<!", b"<html", b"<?xml", b"<head")):
        return (
            "is a web page, not a model. Download the file itself, not the page that links to it."
        )
    if start.startswith(b"version https://git-lfs"):
        return "only points to a file in Git LFS. Fetch that with git lfs pull."
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return (
            "holds pickled Python objects, and opening those would run code. "
            "Save the weights alone, with torch.save(model.state_dict(), ...)."
        )
    return "is cut off, or is not a model file of this kind. Copy or download it again."


def _read(path: Path, is_safetensors: bool) -> tuple[Any, dict[str, str]]:
    if is_safetensors:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    with torch.serialization.safe_globals([Namespace]):  # many checkpoints keep their flags in one
        return torch.load(path, "cpu", weights_only=True), {}


def _is_state(saved: object) -> bool:
    if not isinstance(saved, Mapping) or not saved:
        return False
    tensors = (v for key, v in saved.items() if not str(key).endswith("_extra_state"))
    return all(isinstance(key, str) for key in saved) and all(map(torch.is_tensor, tensors))
