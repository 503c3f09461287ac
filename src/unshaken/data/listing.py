"""The paths and labels of picture files, as a folder or a table gives them."""

import re
from dataclasses import dataclass, field

PICTURE = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[bgpn]m|jp2|avif|hei[cf])$", re.I)


@dataclass
class Listing:
    """A listing holds the path and class name of each picture, by split."""

    splits: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    classes: set[str] = field(default_factory=set)
    """These come from all splits, so a class that one split lacks does not shift its labels."""
    from_folders: bool = False
