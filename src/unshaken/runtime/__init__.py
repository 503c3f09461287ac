"""Control how passes run: device, precision, memory layout, modes and randomness."""

from unshaken.runtime.allocator import reusing_memory
from unshaken.runtime.hardware import Runtime, pick_device
from unshaken.runtime.isolation import (
    duplicate,
    evaluation_mode,
    isolated,
    keeping_buffers,
    load_state,
    reseed,
)
from unshaken.runtime.network import Network

__all__ = [
    "Network",
    "Runtime",
    "duplicate",
    "evaluation_mode",
    "isolated",
    "keeping_buffers",
    "load_state",
    "pick_device",
    "reseed",
    "reusing_memory",
]
