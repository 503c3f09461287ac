"""From names, files and Python objects to checked images."""

from unshaken.data.images import Images, as_floats
from unshaken.data.sources import NAMED_DATA, Source, open_data

__all__ = ["NAMED_DATA", "Images", "Source", "as_floats", "open_data"]
