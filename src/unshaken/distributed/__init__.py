"""Run one job on several processes, with torch.distributed."""

from unshaken.distributed.joining import join_world
from unshaken.distributed.world import SINGLE_PROCESS, Shard, World

__all__ = ["SINGLE_PROCESS", "Shard", "World", "join_world"]
