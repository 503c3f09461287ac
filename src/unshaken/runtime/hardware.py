"""Choose the device, precision and memory layout that suit this machine and this model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution

from unshaken.errors import InputError, choose
from unshaken.runtime import graph
from unshaken.runtime.isolation import evaluation_mode
from unshaken.runtime.operators import in_sight
from unshaken.runtime.outputs import logits_in
from unshaken.runtime.recomputation import faithful_recomputation
from unshaken.runtime.shortcuts import Shortcuts

WIDEST_VECTOR = 16  # float32 values, under AVX-512


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception:  # each backend has its own way to be missing
        raise InputError(
            f"Device {str(name)!r} is not available here. Use 'cpu', or 'auto' for the best one."
        ) from None
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is native. When emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def on_this_machine(device: str, precision: str) -> dict[str, str]:
    """Replace a saved run's hardware settings with "auto" where this machine lacks them."""
    try:
        place = pick_device(device)
    except InputError:
        return {"device": "auto", "precision": "auto"}
    emulated = precision == "bfloat16" and not has_bfloat16(place)
    return {"device": device, "precision": "auto" if emulated else precision}


@dataclass(frozen=True)
class Runtime:
    """A runtime runs forward passes on one device, in one precision and memory layout."""

    device: torch.device
    bfloat16: bool = False
    channels_last: bool = False
    micro_batch_size: int | None = None
    """Training holds the activations of at most this many images at once."""

    @classmethod
    def tuned(cls, model: nn.Module, example: Tensor, precision: str = "auto") -> Self:
        """Choose the fastest settings that `model` runs with, and convert it to that layout."""
        device = example.device
        automatic = has_bfloat16(device) and example.dtype == torch.float32
        choices = {"auto": automatic, "float32": False, "fp32": False}
        choices |= {"bfloat16": True, "bf16": True}
        runtime = cls(device, choose("precision", precision, choices))
        if precision == "auto" and runtime.bfloat16 and not runtime.can_run(model, example):
            runtime = cls(device)
        # A model that reshapes with view() may not take channels-last activations.
        faster = replace(runtime, channels_last=True)
        if _trains_in_channels_last(model, example) and faster.can_run(
            faster.arrange(model), example
        ):
            return faster
        runtime.arrange(model)
        return runtime

    @property
    def precision(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def arrange(self, model: nn.Module) -> nn.Module:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=self.layout)
        return model

    def place(self, images: Tensor) -> Tensor:
        images = images.to(self.device)
        # A grey batch is contiguous in both layouts. Kernels choose by its strides, so set them.
        if self.channels_last and images.stride(1) == 1:
            return images.contiguous(memory_format=torch.channels_last)
        return torch.empty_like(images, memory_format=self.layout).copy_(images)

    def shortcuts(self) -> AbstractContextManager[object]:
        return Shortcuts() if self.channels_last and self.device.type == "cpu" else nullcontext()

    def precision_scope(self) -> AbstractContextManager[object]:
        # Cached casts from a gradient-free pass would cut the next pass off from the weights.
        reduced = partial(torch.autocast, self.device.type, torch.bfloat16, cache_enabled=False)
        return reduced() if self.bfloat16 else nullcontext()

    def forward(self, model: nn.Module, images: Tensor) -> Tensor:
        """Return logits in the images' dtype. A single logit is read as two classes."""
        with self.precision_scope(), self.shortcuts():
            output = call_model(model, images.clone())  # it may change its input in place
        return as_logits(output, len(images)).to(images.dtype)

    def can_run(self, model: nn.Module, example: Tensor) -> bool:
        images = self.place(example).detach().requires_grad_()
        try:
            with evaluation_mode(model), torch.enable_grad():
                logits = self.forward(model, images)
                if logits.requires_grad:
                    torch.autograd.grad(logits.sum(), images, allow_unused=True)
        except (RuntimeError, TypeError):
            return False
        return True


def allows_channels_last(device: torch.device) -> bool:
    """On Apple's GPUs, BatchNorm's channels-last gradients are silently wrong (pytorch#175189)."""
    return device.type != "mps"


def _trains_in_channels_last(model: nn.Module, example: Tensor) -> bool:
    """oneDNN corrupts memory in the weight gradient of a strided 1 x 1 convolution.

    It happens where the input has fewer channels than a vector has lanes, as with 7 under AVX2.
    """
    if example.device.type != "cpu":
        return allows_channels_last(example.device)
    # Layers show what only training runs, and the graph shows TorchScript and functional calls.
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    found = [(layer.weight.shape, layer.stride) for layer in layers]
    with evaluation_mode(model), torch.enable_grad(), optimized_execution(False):
        found += graph.convolutions(call_model(model, example.detach().requires_grad_().clone()))
    return not any(
        shape[2:] == (1, 1) and shape[1] < WIDEST_VECTOR and max(stride) > 1
        for shape, stride in found
    )


def call_model(model: nn.Module, images: Tensor) -> Tensor:
    """Every forward pass goes through here."""
    if torch.compiler.is_compiling():
        return logits_in(model(images))
    # Inside another autocast block, a model's own would go on using its first cast of the weights.
    torch.clear_autocast_cache()
    with faithful_recomputation(), in_sight(model):
        return logits_in(model(images))


def at_least_two(images: Tensor) -> Tensor:
    """Duplicate a single image, since many models squeeze away a batch of one or refuse it."""
    return torch.cat([images, images]) if len(images) == 1 else images


def as_logits(output: Tensor, count: int) -> Tensor:
    """Reshape to (images, classes). A single logit z stands for the pair (0, z)."""
    if output.numel() == count:
        return nn.functional.pad(output.reshape(count, 1), (1, 0))
    if output.ndim < 2 or output.shape[0] != count or output.numel() != count * output.shape[1]:
        raise InputError(
            f"For {count} images the model returns shape {tuple(output.shape)}. "
            "It must return one row of logits per image."
        )
    return output.flatten(1)
