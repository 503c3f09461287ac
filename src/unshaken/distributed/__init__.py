"""The processes that share a job, and what they exchange."""

from unshaken.distributed.joining import join_world
from unshaken.distributed.world import SINGLE_PROCESS, Shard, World

__all__ = ["SINGLE_PROCESS", "Shard", "World", "join_world"]
