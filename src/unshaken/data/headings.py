"""What the columns of tables, and the keys of rows and archives, are usually called."""

import re
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

HEADINGS = {  # from the best name down, without case, spaces and underscores
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image"),
    "label": (
        *("label", "labels", "class", "classname", "category", "target", "y"),
        *("finelabel", "finelabels", "targets", "classid", "classidx", "classindex", "classlabel"),
        *("labelid", "labelname", "categoryid", "cls", "digit", "emotion"),
    ),
    "split": ("split", "subset", "set", "partition"),
    "image": (
        *("x", "pixelvalues", "image", "images", "img", "imgs", "pixels", "data"),
        *("input", "inputs", "picture", "photo", "jpg", "png", "webp", "features", "batch"),
    ),
}


def plain_heading(text: object) -> str:
    return re.sub(r"[\s_-]", "", str(text)).casefold()


def key_for(role: str, keys: Iterable[T]) -> T | None:
    """Return the key that best names this role."""
    plain = {plain_heading(key): key for key in keys}
    return next((plain[name] for name in HEADINGS[role] if name in plain), None)
