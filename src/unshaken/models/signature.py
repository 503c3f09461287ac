"""Record a network's logits on fixed images, to detect code changes that the weights still fit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from unshaken.models.inspection import parameter_type
from unshaken.models.layers import Shape
from unshaken.runtime import Runtime, duplicate, isolated
from unshaken.runtime.precision import full_precision

IMAGES, OUTPUTS = 4, 32
SAME_MACHINE, OTHER_MACHINE = 1e-3, 5e-2  # of the logits' length: a model may use half precision

Signature = dict[str, Any]


def signature(model: nn.Module, shape: Shape) -> Signature:
    """Compute the signature. It is empty if the logits are not repeatable under a torch seed."""
    device = next(model.parameters()).device
    probe = Runtime(device).arrange(duplicate(model).eval())
    images = _test_images(shape).to(device, parameter_type(model))
    plain = _logits(probe, images)
    if not plain.isfinite().all() or not _alike(_logits(probe, images), plain, SAME_MACHINE / 10):
        return {}
    for layer in probe.train().modules():  # for dropout and the like, which eval mode hides
        if isinstance(layer, _NormBase):
            layer.eval()
    training = _logits(probe, images)
    repeats = _alike(_logits(probe, images), training, SAME_MACHINE / 10)
    return {
        "machine": f"{torch.__version__} {device.type} {torch.backends.cpu.get_cpu_capability()}",
        "random": not _alike(_logits(probe.eval(), images, seed=1), plain, SAME_MACHINE),
        "eval": plain.tolist(),
        "train": training.tolist() if repeats else None,
        "frozen": [at for at, p in enumerate(model.parameters()) if not p.requires_grad],
        "momenta": [layer.momentum for layer in model.modules() if isinstance(layer, _NormBase)],
    }


def computes_alike(found: Signature, saved: Signature, in_training: bool) -> bool:
    if not found or not saved:
        return True
    if in_training and any([*found[key]] != [*saved[key]] for key in ("frozen", "momenta")):
        return False
    if found["machine"] != saved["machine"]:  # which may draw other random numbers
        modes, tolerance = [] if saved["random"] else ["eval"], OTHER_MACHINE
    else:
        modes, tolerance = ["eval", "train"] if in_training else ["eval"], SAME_MACHINE
    return all(
        _alike(torch.tensor(found[mode]), torch.tensor(saved[mode]), tolerance)
        for mode in modes
        if found[mode] and saved[mode]
    )


def _test_images(shape: Shape) -> Tensor:
    coarse = (torch.arange(IMAGES * shape[0] * 64).double().square().sin() + 1) / 2
    return F.interpolate(coarse.view(IMAGES, shape[0], 8, 8), shape[1:], mode="bilinear")


def _logits(model: nn.Module, images: Tensor, seed: int = 0) -> Tensor:
    with isolated(seed, images.device), torch.no_grad(), full_precision():
        return Runtime(images.device).forward(model, images)[:, :OUTPUTS].float().cpu()


def _alike(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    same_shape = found.shape == expected.shape
    return same_shape and bool((found - expected).norm() <= tolerance * expected.norm())
