"""Where and how passes run: device, precision, memory layout, modes and randomness."""

from unshaken.runtime.hardware import Runtime, pick_device
from unshaken.runtime.isolation import (
    duplicate,
    evaluation_mode,
    isolated,
    keeping_buffers,
    reseed,
)
from unshaken.runtime.joining import join_team
from unshaken.runtime.memory import reusing_memory
from unshaken.runtime.network import Network
from unshaken.runtime.team import ALONE, Share, Team

__all__ = [
    "ALONE",
    "Network",
    "Runtime",
    "Share",
    "Team",
    "duplicate",
    "evaluation_mode",
    "isolated",
    "join_team",
    "keeping_buffers",
    "pick_device",
    "reseed",
    "reusing_memory",
]
