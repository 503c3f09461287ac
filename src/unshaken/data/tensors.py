"""Convert an array-like value to a tensor, without a copy where possible."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unshaken.errors import InputError


def as_tensor(array: Any, what: str) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    try:
        values = np.asarray(array)
        if not values.dtype.isnative or min(values.strides, default=0) < 0:
            values = values.astype(values.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which stay so
            return torch.from_numpy(values)
    except (TypeError, ValueError):
        raise InputError(
            f"The {what} must be a tensor or an array of numbers, all of one shape."
        ) from None
