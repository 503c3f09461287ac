"""Pretrained networks, named as timm:NAME, torchvision:NAME or hf:NAME."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from unshaken.errors import InputError, first_line, require
from unshaken.models.hubs.base import UNTRAINED, Blueprint, BuildRequest, Hub, ModelCard
from unshaken.models.hubs.from_hugging_face import HuggingFace
from unshaken.models.hubs.from_timm import Timm
from unshaken.models.hubs.from_torchvision import Torchvision

__all__ = ["UNTRAINED", "Blueprint", "BuildRequest", "ModelCard", "consulting", "names_hub"]

HUBS: dict[str, tuple[Hub, str]] = {
    "timm": (Timm(), "timm"),
    "torchvision": (Torchvision(), "torchvision"),
    "hf": (HuggingFace(), "transformers"),
}
LONGEST_WAIT = 2**31 // 1000  # seconds; the system counts milliseconds in 32 bits


def names_hub(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in HUBS


@contextmanager
def consulting(name: str) -> Iterator[tuple[Hub, str]]:
    """Yield the hub and its own name for the network. Failures become an `InputError`."""
    prefix, _, rest = name.partition(":")
    hub, package = HUBS[prefix]
    require(package, prefix)
    _cap_timeout()
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            yield hub, rest
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for a bad name or no connection
        raise InputError(
            f"Could not get {name} ({first_line(error)}). Check the name and the connection. "
            f"Without one, pass a weights file too, or write {name}{UNTRAINED}."
        ) from None


def _cap_timeout() -> None:
    """A huge HF_HUB_ETAG_TIMEOUT, meant as no limit, overflows when a connection is opened."""
    if find_spec("huggingface_hub"):
        settings: Any = import_module("huggingface_hub.constants")
        settings.HF_HUB_ETAG_TIMEOUT = min(settings.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
