"""Check tensors and arrays, and bring them to one layout."""

import math
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from unshaken.data.image_buffer import ImageBuffer
from unshaken.data.images import Images, block_size
from unshaken.data.labels import read_labels
from unshaken.data.tensors import as_tensor
from unshaken.errors import InputError
from unshaken.parsing import MAX_SIDE

ROUNDING = 1e-5  # how far outside [0, 1] arithmetic may leave a pixel


def from_arrays(pixels: Any, labels: Any) -> Images:
    """Validate the arrays. The result may share memory with `pixels`, but never writes to it."""
    fields = read_labels(labels)
    return _paired(read_pixels(pixels, single=len(fields["labels"]) == 1), **fields)


def from_blocks(blocks: Iterable[Any], labels: Iterable[Any]) -> Images:
    """Collect blocks of images in bounded memory. `labels` is read after the last block."""
    image_buffer = None
    for block in blocks:
        pixels = read_pixels(block, offset=len(image_buffer or ()))
        pixels = pixels.float() if pixels.is_floating_point() else pixels
        if image_buffer is None:
            image_buffer = ImageBuffer(tuple(pixels.shape[1:]), pixels.dtype)
        if (pixels.shape[1:], pixels.dtype) != (image_buffer.shape[1:], image_buffer.dtype):
            raise mixed_images(len(image_buffer))
        image_buffer.append(pixels)
    if image_buffer is None:
        raise InputError("The data holds no images.")
    return _paired(image_buffer, **read_labels(np.concatenate(list(labels))))


def blocks_of(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> Iterator[np.ndarray]:
    """Read records of one shape from here to the end of the file, a block at a time."""
    while raw := file.read(block_size(shape) * math.prod(shape) * np.dtype(dtype).itemsize):
        yield np.frombuffer(raw, dtype).reshape(-1, *shape)


def colours_come_last(rows: np.ndarray, side: int) -> bool | None:
    """For flat colour images: the right order gives the smoother pictures. None if neither does."""
    pixels = rows.astype(np.float32)
    orders = pixels.reshape(-1, 3, side, side), np.moveaxis(pixels.reshape(-1, side, side, 3), 3, 1)
    first, last = (sum(np.abs(np.diff(x, axis=axis)).mean() for axis in (2, 3)) for x in orders)
    return bool(last < first) if max(first, last) > 1.2 * min(first, last) else None


def mixed_images(near: int) -> InputError:
    return InputError(
        f"The images differ in size or type, from about number {near} on. "
        "Give image_size, or resize them to one size."
    )


def read_pixels(array: Any, single: bool = False, offset: int = 0) -> Tensor:
    pixels = as_tensor(array, "images")
    if single and pixels.ndim in (2, 3) and len(pixels) != 1:
        pixels = pixels[None]
    if pixels.ndim not in (3, 4) or not pixels.numel():
        raise InputError(
            f"The images have shape {tuple(pixels.shape)}. Pass one or more, as count x channels x "
            "height x width, count x height x width x channels, or count x height x width."
        )
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels
    if _channels_come_last(pixels.shape, from_torch=isinstance(array, Tensor)):
        pixels = pixels.permute(0, 3, 1, 2)
    if max(pixels.shape[2:]) > MAX_SIDE:
        raise InputError(
            f"An image side is over the limit of {MAX_SIDE} pixels. Resize the images."
        )
    if pixels.dtype != torch.uint8:
        _check_floats(pixels, offset)
    return pixels


def _paired(pixels: Tensor | ImageBuffer, labels: Tensor, **fields: Any) -> Images:
    if len(pixels) != len(labels):
        raise InputError(f"There are {len(pixels)} images but {len(labels)} labels. Pass one each.")
    return Images(pixels, labels, **fields)


def _channels_come_last(shape: torch.Size, from_torch: bool) -> bool:
    first, last = shape[1], shape[3]
    if first in (1, 3) and last in (1, 3) and not from_torch:
        raise InputError(
            f"In shape {tuple(shape)}, the channels could come first or last. "
            "Pass a torch tensor with the channels first."
        )
    return first not in (1, 3) and (last in (1, 3) or last <= 4 < first)


def _check_floats(pixels: Tensor, offset: int) -> None:
    if not pixels.is_floating_point():
        raise InputError(
            f"The pixels are {str(pixels.dtype).removeprefix('torch.')}, whose range is unclear. "
            "Convert them to uint8 (0 to 255) or to floats (0 to 1)."
        )
    size = block_size(tuple(pixels.shape[1:]))
    extremes = [torch.stack(block.aminmax()) for block in pixels.split(size)]
    low, high = (float(value) for value in torch.stack(extremes).aminmax())
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        return
    if len(broken := (~pixels.isfinite()).flatten(1).any(1).nonzero()):
        raise InputError(
            f"Image {offset + int(broken[0])} has a NaN or infinite pixel. Repair or remove it."
        )
    if low < -ROUNDING:
        fix = (
            "They look standardised. Pass the raw images, and make standardisation the model's "
            "first layer: nn.Sequential(unshaken.Standardise(mean, std), model)."
        )
    elif high > 2:
        fix = "If they run to 255, divide them by 255 or convert them to uint8."
    else:
        fix = "Clamp or rescale them."
    raise InputError(
        f"Pixels must lie in [0, 1], but these run from {low:.6g} to {high:.6g}. {fix}"
    )
