"""Locate the cache of downloads and compiled code."""

import os
from pathlib import Path


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("UNSHAKEN_DATA") or Path(caches, "unshaken")).expanduser()
