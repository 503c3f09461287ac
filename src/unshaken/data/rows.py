"""Read one item of a data set, or one batch: a pair, or a dict as Hugging Face has them."""

import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unshaken.data import decoding
from unshaken.data.headings import key_for, plain_heading
from unshaken.data.parquet import Shards
from unshaken.errors import InputError, listing

Reader = Callable[[Image.Image], Image.Image]
NO_LABEL = re.compile(r"(id|idx|index|key|name|path|file|text|caption|url)$")


def image_and_label(item: Any, read: Reader = decoding.as_shown) -> tuple[Any, Any]:
    """`read` is given any picture that is still encoded, as soon as its header is read."""
    if isinstance(item, Mapping):
        image, label = (item[key] for key in _keys(item))
    elif isinstance(item, tuple | list) and len(item) >= 2:
        image, label = item[:2]
    else:
        raise InputError(
            "The dataset must return (image, label) pairs, or dicts with an image and a label."
        )
    if image is None or label is None:
        raise InputError(f"A row has no {'image' if image is None else 'label'}. Remove it.")
    return _decoded(image, read), label


def label_names(rows: Any) -> list[str] | None:
    """Return the names of a Hugging Face data set's classes, or those in its files."""
    if not isinstance(features := getattr(rows, "features", None), Mapping):
        return rows.class_names if isinstance(rows, Shards) else None
    return getattr(features.get(key_for("label", features)), "names", None)


def _keys(row: Mapping[Any, Any]) -> tuple[Any, Any]:
    pictures = [key for key, value in row.items() if _is_picture(value)]
    image = key_for("image", row)
    image = pictures[0] if image is None and len(pictures) == 1 else image
    rest = [key for key in row if key != image]
    is_only_one = len(rest) == 1 and not NO_LABEL.search(plain_heading(rest[0]))
    label = rest[0] if is_only_one and not key_for("label", rest) else key_for("label", rest)
    if image is None or label is None:
        raise InputError(
            f"The rows have {listing(map(str, row))}. Call the picture image, and its class label."
        )
    return image, label


def _is_picture(value: Any) -> bool:
    encoded = isinstance(value, bytes) or (isinstance(value, Mapping) and "bytes" in value)
    return encoded or isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _decoded(image: Any, read: Reader) -> Any:
    if isinstance(image, list):  # Arrow's arrays come back as lists, without their type
        values = np.asarray(image)
        is_bytes = values.dtype.kind == "i" and values.min() >= 0 and values.max() <= 255
        return values.astype(np.uint8) if is_bytes else values
    if isinstance(image, str | Path):
        image = {"path": str(image)}
    if not isinstance(image, bytes | Mapping):
        return image
    fields: Mapping[str, Any] = image if isinstance(image, Mapping) else {"bytes": image}
    if not fields.get("bytes") and not Path(fields.get("path") or "").is_file():
        raise InputError(f"A row holds no picture, and its file {fields.get('path')} is missing.")
    try:
        file = io.BytesIO(fields["bytes"]) if fields.get("bytes") else fields["path"]
        with decoding.opened(file) as picture:
            return read(picture)
    except decoding.UnreadableError as fault:
        name = fields.get("path") or "in a row"
        raise InputError(f"The picture {name} cannot be read: {fault}. Remove it.") from None
