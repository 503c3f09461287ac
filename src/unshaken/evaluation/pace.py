"""How many images an evaluation handles at once, and how precisely, on each kind of device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unshaken import losses


@dataclass(frozen=True)
class Pace:
    chunk_images: int
    batch_values: int
    largest_batch: int
    fixed_shapes: bool
    """Pad batches to a few sizes, because the device plans its kernels anew for each shape."""
    opens_roughly: bool
    """Take the gradients of the race's first heats in bfloat16. All else is in float32."""

    def batch_size(self, image: Tensor, passes_each: int) -> int:
        """A multiple of the nuclear attack's group for small images, and modest for large ones."""
        size = min(self.largest_batch, max(16, self.batch_values // image.numel() // passes_each))
        return size - size % losses.NUCLEAR_GROUP if size > losses.NUCLEAR_GROUP else size

    def padded(self, images: Tensor, batch_size: int) -> Tensor:
        count = len(images)
        size = min(batch_size, max(16, 1 << (count - 1).bit_length())) if self.fixed_shapes else 0
        if size <= count:
            return images
        return torch.cat([images, images[:1].detach().expand(size - count, -1, -1, -1)])


# A thousand images are enough for a race to learn what sort of model it faces. A GPU takes more, so
# that the narrow later heats still fill its batches.
ON_CPU = Pace(1000, 2**18, 512, fixed_shapes=False, opens_roughly=False)
ON_GPU = Pace(10_000, 2**22, 1024, fixed_shapes=True, opens_roughly=True)


def pace_on(device: torch.device) -> Pace:
    return ON_GPU if device.type == "cuda" else ON_CPU
