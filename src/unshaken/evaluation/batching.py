"""Batch sizes and precision for attacks, by type of device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks.gradient import Model
from unshaken.runtime.memory import activation_bytes, spare_memory

HEADROOM = 4  # times a pass's activations: the blur keeps more, and kernels need space to work in
SMALLEST_BATCH = 16


@dataclass(frozen=True)
class Batching:
    """The limits on chunk and batch sizes for one type of device, and its use of bfloat16."""

    chunk_images: int
    batch_values: int
    largest_batch: int
    fixed_shapes: bool
    """Pad batches to a few sizes, because the device plans its kernels anew for each shape."""
    float32_in_channels_last: bool
    """False where the device, like cuDNN, has few full float32 kernels for that layout."""
    bfloat16_from: int
    """The bytes of activations per image from which a network gains from bfloat16."""

    def gains_from_bfloat16(self, model: Model, example: Tensor) -> bool:
        return not self.bfloat16_from or activation_bytes(model, example) >= self.bfloat16_from

    def batch_size(self, model: Model, example: Tensor, passes_each: int = 1) -> int:
        """Choose a size that fits in memory and does not split the nuclear attack's groups."""
        size = self.batch_values // example[0].numel() // passes_each
        size = min(self.largest_batch, max(SMALLEST_BATCH, size))
        if math.isfinite(spare := spare_memory(example.device)):
            fitting = int(spare / HEADROOM / max(1, activation_bytes(model, example)))
            size = min(size, 1 << max(1, fitting.bit_length() - 1))
        return size - size % losses.NUCLEAR_GROUP if size > losses.NUCLEAR_GROUP else size

    def padded(self, images: Tensor, batch_size: int) -> Tensor:
        count = len(images)
        size = min(batch_size, max(SMALLEST_BATCH, 1 << (count - 1).bit_length()))
        if not self.fixed_shapes or size <= count:
            return images
        return torch.cat([images, images[:1].detach().expand(size - count, -1, -1, -1)])


# A thousand images are enough for the search to learn how the model behaves. A GPU takes more, so
# that the later rounds, which have few pairs, still fill its batches.
# On a CPU, a small network's time goes to the work around its multiplications.
ON_CPU = Batching(1000, 2**18, 512, False, float32_in_channels_last=True, bfloat16_from=2**19)
ON_GPU = Batching(10_000, 2**26, 1024, True, float32_in_channels_last=False, bfloat16_from=0)
BY_DEVICE = {"cuda": ON_GPU}


def batching_on(device: torch.device) -> Batching:
    return BY_DEVICE.get(device.type, ON_CPU)
