"""Probe any model for its class count, dtype and digest, and check that it can be trained."""

import hashlib

import torch
from torch import Tensor, nn

from unshaken.errors import InputError, first_line
from unshaken.runtime import Network, Runtime, duplicate, evaluation_mode, graph
from unshaken.runtime.hardware import at_least_two
from unshaken.runtime.memory import is_out_of_memory


def count_classes(model: nn.Module, example: Tensor) -> int:
    """Count the outputs. This also checks, before any long work, that the images fit."""
    try:
        with evaluation_mode(model), torch.no_grad():
            return Runtime(example.device).forward(model, at_least_two(example)).shape[1]
    except (RuntimeError, AssertionError, ValueError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        shape = " x ".join(map(str, example.shape[1:]))
        raise InputError(
            f"The model cannot take images of {shape} (channels x height x width): "
            f"{first_line(error)}. Use a model that fits the images, or set image_size."
        ) from None


def check_attackable(model: nn.Module, example: Tensor) -> None:
    """Refuse a model without input gradients. Attacks would fail, so it would only look robust."""
    images = example.clone().requires_grad_()
    try:
        with evaluation_mode(model):
            logits = Runtime(example.device).forward(model, images)
            rounds = any(graph.kind(node) in graph.ROUNDING for node in graph.nodes(logits))
            (gradient,) = torch.autograd.grad(logits[:, -1].sum(), images)
        masked = rounds and not gradient.any()  # zero alone may be a head that starts at zero
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        masked = True
    if masked:
        raise InputError(
            "No gradient reaches the model's input, so training could not attack it. Remove "
            "rounding, detach and no_grad from it. To freeze layers, use requires_grad_(False)."
        )


def check_trains_on_one(model: nn.Module, example: Tensor) -> None:
    runtime = Runtime(example.device)
    try:
        with torch.no_grad():
            Network(duplicate(model), runtime).training(example[:1])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The model cannot train on one image at a time ({first_line(error)}). "
            "Raise batch_size."
        ) from None


def parameter_type(model: nn.Module) -> torch.dtype:
    """Return float64 for a model with such parameters, and otherwise float32."""
    double = any(tensor.dtype == torch.float64 for tensor in model.parameters())
    return torch.float64 if double else torch.float32


def digest(model: nn.Module) -> str:
    """Return a SHA-256 of the model's printed structure, weights and buffers."""
    digest = hashlib.sha256(str(model).encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
