"""A stand-in for CUDA graphs on a CPU, with their rules.

It records kernels with their tensors and Python values frozen, and replays them in the same memory.
Like a graph, it refuses reads from the device, copies to it, and shapes that depend on data.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

UNRECORDABLE = {
    *("_local_scalar_dense", "is_nonzero", "equal", "lift_fresh", "_linalg_svd"),
    *("nonzero", "masked_select", "_unique2", "bincount", "repeat_interleave"),
}


class FakeGraphs(TorchDispatchMode):
    def trial_run(self):
        return nullcontext()

    def record(self, work):
        self.calls = calls = []
        with self:
            outputs = work()
        return outputs, lambda: _replay(calls)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(index is not None and index.dtype == torch.bool for index in args[1])
        )
        if name in UNRECORDABLE or masks:
            raise RuntimeError(f"{name} cannot be recorded")
        result = func(*args, **(kwargs or {}))
        if (
            not func.is_view
            and func.namespace == "aten"
            and torch.Tag.inplace_view not in func.tags
        ):
            self.calls.append((func, args, kwargs or {}, result))
        return result


def _replay(calls):
    with torch.inference_mode():  # kernels alone, with no autograd
        for func, args, kwargs, result in calls:
            again = func(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)
