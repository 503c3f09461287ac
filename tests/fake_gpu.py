"""A fake GPU: a second PyTorch device with an accelerator's rules, computed on the CPU.

Its tensors do not mix with the host's, have no NumPy view, and draw from a generator of their own.
Installing it changes the whole process, so the tests that use it run in one of their own.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from fake_graphs import FakeGraphs
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from unshaken.acceleration import accelerator as acceleration
from unshaken.evaluation import batching, target_model
from unshaken.runtime import hardware

NAME, aten = "fakegpu", torch.ops.aten
CROSSING = {"copy_", "_to_copy", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # may take the host's indices
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount"}

generator = torch.Generator()
traffic = Counter()
"""Counts "reads", for which the host waits, and "uploads"."""


class OnFakeGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.held = values
        return tensor

    def __tensor_flatten__(self):  # with this, a module that moves swaps its tensors whole
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnFakeGpu(inner["held"])

    def __repr__(self):
        return f"OnFakeGpu({self.held})"

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})


def _run(func, *args, **kwargs):
    name, target = func.overloadpacket.__name__, kwargs.get("device")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    hosted = [tensor for tensor in tensors if not isinstance(tensor, OnFakeGpu)]
    leaves = torch.device(target).type != NAME if target else False
    if name in CROSSING:
        leaves = leaves or (not isinstance(tensors[0], OnFakeGpu) and not target)
        traffic.update(reads=leaves, uploads=bool(hosted) and not leaves)
    elif name in INDEXING and isinstance(args[0], OnFakeGpu):
        traffic.update(uploads=any(tensor.ndim for tensor in hosted))
    elif any(tensor.ndim for tensor in hosted):
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    if name.startswith("_fused") and getattr(kwargs["lr"], "dtype", None) == torch.float64:
        raise RuntimeError(f"{func} takes its learning rate in float32")
    masked = name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    traffic.update(reads=name in WAITING or masked)

    inner_args, inner_kwargs = tree_map_only(OnFakeGpu, lambda t: t.held, (args, kwargs))
    with _device_rng(torch.Tag.nondeterministic_seeded in func.tags):
        result = func(*inner_args, **inner_kwargs | ({"device": "cpu"} if target else {}))
    if leaves or result is None:
        return result
    result = tree_map_only(torch.Tensor, OnFakeGpu, result)
    written = func._schema.returns[0].alias_info
    if (written and written.is_write) or func.is_view:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


@contextmanager
def _device_rng(needed):
    if not needed:
        yield
        return
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


class Backend(_DummyBackendModule):
    def manual_seed(self, seed):
        generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, _=None):
        return generator.get_state()

    def set_rng_state(self, state, _=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class DeviceGraphs(FakeGraphs):
    """Like a graph, it holds only the device's own work, and nothing may cross to or from it."""

    def record(self, work):
        before = traffic.total()
        recorded = super().record(work)
        if traffic.total() > before:
            raise RuntimeError("a transfer cannot be recorded")
        self.calls[:] = [call for call in self.calls if OnFakeGpu in map(type, tree_leaves(call))]
        return recorded


def _in_bfloat16(func, *args):
    """Imitate a GPU's autocast, for the layers that matter."""
    with torch.autocast(NAME, enabled=False):
        return func(*tree_map_only(OnFakeGpu, torch.Tensor.bfloat16, args))


_libraries = []  # their registrations last as long as they do


def install():
    _setup_privateuseone_for_python_backend(NAME, Backend())
    _libraries[:] = kernels, rest = [
        torch.library.Library(space, "IMPL") for space in ("aten", "_")
    ]
    # A tensor is created through these. From then on, OnFakeGpu sees every call.
    for factory in aten.empty.memory_format, aten.empty_strided.default:
        kernels.impl(factory, partial(_run, factory), "PrivateUse1")
    upload = partial(_run, aten.copy_.default)
    kernels.impl("_copy_from", lambda source, target, *_: upload(target, source), "PrivateUse1")
    for layer in aten.conv2d.default, aten.linear.default:
        kernels.impl(layer, partial(_in_bfloat16, layer), "AutocastPrivateUse1")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    acceleration.RECORDERS[NAME], batching.BY_DEVICE[NAME] = DeviceGraphs, batching.ON_GPU
    native = hardware.has_bfloat16
    hardware.has_bfloat16 = target_model.has_bfloat16 = lambda on: on.type == NAME or native(on)
