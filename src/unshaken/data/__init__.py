"""Open data sets, files and Python objects as validated images with labels."""

from unshaken.data.images import Images, as_floats
from unshaken.data.named import NAMED_DATA
from unshaken.data.opening import open_data
from unshaken.data.picture_files import read_files
from unshaken.data.resize import Resize
from unshaken.data.source import Source

__all__ = [
    "NAMED_DATA",
    "Images",
    "Resize",
    "Source",
    "as_floats",
    "open_data",
    "read_files",
]
