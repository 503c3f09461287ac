"""From names, files and Python objects to checked images."""

from unshaken.data.framing import Framing, ImageSize
from unshaken.data.images import Images, as_floats
from unshaken.data.named import NAMED_DATA
from unshaken.data.opening import open_data
from unshaken.data.pictures import loaded
from unshaken.data.source import Source

__all__ = [
    "NAMED_DATA",
    "Framing",
    "ImageSize",
    "Images",
    "Source",
    "as_floats",
    "loaded",
    "open_data",
]
