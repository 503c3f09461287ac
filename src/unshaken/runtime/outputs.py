"""Find the scores in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from unshaken.errors import InputError, listing

NAMES = ("logits", "logit", "scores", "probabilities", "probs")


def logits_in(output: object) -> Tensor:
    """Return the table that is named as logits, or the first one if all have the same shape."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    tables = score_tables(output)
    if not tables:
        raise InputError(
            f"The model returns a {type(output).__name__} without scores. It must return its "
            "logits: a tensor with one row per image."
        )
    if any(a.shape != b.shape for a, b in pairwise(tables.values())):
        shapes = (f"{key} with {table[0].numel()} columns" for key, table in tables.items())
        raise InputError(
            f"The model returns {listing(shapes)}, and any may be its logits. Name the right one "
            f"as output, as in --output {next(iter(tables))}."
        )
    return next(iter(tables.values()))


def score_tables(output: object) -> dict[str, Tensor]:
    """Return the outputs that may hold a score for each class, by their keys or positions."""
    tables = {
        key: tensor
        for key, tensor in tensors_by_key(output)
        if tensor.is_floating_point() and tensor.ndim and tensor.shape[2:].numel() == 1
    }
    for name in NAMES:
        if named := {k: t for k, t in tables.items() if k.lower().rpartition(".")[2] == name}:
            return named
    return {key: table for key, table in tables.items() if table.ndim > 1} or tables


def tensors_by_key(output: object, key: str = "") -> Iterator[tuple[str, Tensor]]:
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Tensor | np.ndarray):
        yield key, torch.as_tensor(output)
    elif isinstance(output, Mapping | list | tuple):
        for name, inner in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from tensors_by_key(inner, f"{key}.{name}" if key else str(name))
