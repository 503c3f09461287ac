"""Choose a network for a run that names none: the largest one that it can train well."""

import time
from dataclasses import dataclass
from itertools import pairwise

import torch

from unshaken import models
from unshaken.config import Config
from unshaken.methods.method import Method
from unshaken.models.catalogue import QUICK
from unshaken.runtime import Runtime, isolated


@dataclass(frozen=True)
class Size:
    """A network, and what it takes to beat the size before it at equal time."""

    name: str
    images_trained_on: int
    """Summed over all epochs."""
    different_images: int


SIZES = (
    Size("small-cnn", 0, 0),
    Size(f"{QUICK}24", 200_000, 1_000),
    Size(f"{QUICK}32", 450_000, 4_000),
    Size(f"{QUICK}48", 800_000, 10_000),
    Size(f"{QUICK}64", 1_300_000, 20_000),
    Size(f"{QUICK}96", 2_500_000, 40_000),
)
WITHOUT_MINUTES = 3  # a number of epochs says nothing of the user's patience, so take few sizes
STEP_OVER_PASSES = 1.4  # the weights' gradients, BatchNorm, the optimiser and validation


@dataclass(frozen=True)
class Job:
    """What is to be learnt."""

    shape: tuple[int, ...]
    classes: int
    images: int
    epoch_images: int
    """An epoch may use only some of the extra images."""


def usual_model(
    job: Job, config: Config, method: Method, device: torch.device, processes: int = 1
) -> str:
    if device.type != "cpu":
        return "imagenet-resnet18" if job.shape[0] == 3 and max(job.shape[1:]) > 64 else "resnet18"

    # Weights fit one network, whatever the budget. Interval bounds loosen with each layer.
    if config.weights or "certify" in method.certificates(0):
        return SIZES[0].name

    def affordable(size: Size) -> float:
        if not config.minutes:
            return method.epochs * job.epoch_images
        seconds = pass_seconds(size.name, job.shape, job.classes, device, config.precision)
        return 60 * config.minutes * processes / (seconds * method.passes * STEP_OVER_PASSES)

    chosen, *larger = SIZES if config.minutes else SIZES[:WITHOUT_MINUTES]
    for size in larger:
        if job.images < size.different_images or affordable(size) < size.images_trained_on:
            break
        chosen = size
    return chosen.name


def are_neighbours(one: str, other: str) -> bool:
    return any({one, other} <= {a.name, b.name} for a, b in pairwise(SIZES))


def pass_seconds(
    name: str, shape: tuple[int, ...], classes: int, device: torch.device, precision: str
) -> float:
    """Time one image's pass, forward or backward to the input."""
    with isolated(0, device):
        model = models.ModelSpec(name).for_training(shape, classes).to(device).eval()
        images = torch.rand(2, *shape, device=device)
        runtime = Runtime.tuned(model, images, precision)
        while True:  # grow the batch until it has a usual size, or is slow enough to time
            batch, seconds = runtime.place(images).requires_grad_(), []
            for _ in range(2):
                start = time.perf_counter()
                torch.autograd.grad(runtime.forward(model, batch).sum(), batch)[0].sum().item()
                seconds.append(time.perf_counter() - start)
            if len(images) >= 128 or min(seconds) > 0.05:
                return min(seconds) / len(images) / 2
            images = images.repeat(4, 1, 1, 1)
