"""Set images aside, so that they can judge a model that never trained on them."""

import torch
from torch import Tensor

from unshaken.data.images import Images
from unshaken.errors import InputError


def usual_validation_size(count: int) -> int:
    """A tenth of a small set, and 1,000 of a large one: enough to rank epochs, cheap to attack."""
    return max(1, min(count // 10, max(500, count // 50), 1000))


def hold_out(images: Images, size: float) -> tuple[Images, Images]:
    """The rest, and the first images of each class in proportion. `size` is a count or a share."""
    count = max(1, round(size * len(images))) if size < 1 else int(size)
    if not 0 < count <= len(images) - len(images.labels.unique()):
        raise InputError(
            f"Cannot hold {count} of {len(images)} images out and still train on every class. "
            "Use more images, or hold fewer out."
        )
    held = first_of_each_class(images.labels, count)
    return images.select(~held), images.select(held)


def first_of_each_class(labels: Tensor, count: int) -> Tensor:
    """A mask of `count` images, in the classes' proportions. Each class's last is taken last."""
    order = labels.argsort(stable=True)
    per_class = labels.bincount()
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels)) - (per_class.cumsum(0) - per_class)[labels[order]]
    depth = ((rank + 0.5) / per_class[labels]).where(rank < per_class[labels] - 1, 2.0)
    chosen = torch.zeros_like(labels, dtype=torch.bool)
    chosen[depth.argsort(stable=True)[:count]] = True
    return chosen
