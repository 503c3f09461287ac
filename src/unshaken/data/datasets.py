"""Read a PyTorch `Dataset` or `DataLoader` once, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from unshaken.data.arrays import from_blocks, mixed_images, read_pixels
from unshaken.data.decoding import GREY_MODES, as_shown
from unshaken.data.framing import Framing
from unshaken.data.images import Images
from unshaken.errors import InputError

ITEMS_PER_BLOCK = 64


def from_dataset(data: Dataset[Any] | DataLoader[Any], framing: Framing | None) -> Images:
    labels = []

    def blocks() -> Iterator[Any]:
        for batch in _in_order(data) if isinstance(data, DataLoader) else _batches(data, framing):
            images, classes = _pair(batch)
            labels.append(np.asarray(classes.cpu() if torch.is_tensor(classes) else classes))
            yield images

    return from_blocks(blocks(), labels)


def refuse_random_transforms(data: Dataset[Any] | DataLoader[Any]) -> None:
    """Training reads each image once, which would freeze a random transform at a single draw."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset):
        return
    first, again = ([_pair(item)[0] for item in islice(_items(dataset), 16)] for _ in range(2))
    if not all(map(np.array_equal, first, again)):
        raise InputError(
            "The dataset returns a different image each time it is asked. Training reads it once "
            "and augments on the device, so remove its random transforms and pass augment= instead."
        )


def _in_order(loader: DataLoader[Any]) -> Iterable[Any]:
    """Shuffling would scramble per-image results, and drop_last would leave images out."""
    if loader.batch_size is None or type(loader.sampler) not in (RandomSampler, SequentialSampler):
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    return (dataset[position] for position in range(len(dataset)))


def _batches(dataset: Dataset[Any], framing: Framing | None) -> Iterator[tuple[Any, Any]]:
    items, read = _items(dataset), 0
    while block := [_pair(item) for item in islice(items, ITEMS_PER_BLOCK)]:
        images, labels = zip(*block, strict=True)
        if framing:  # one by one, since their sizes may differ
            images = tuple(_framed(image, framing, read + at) for at, image in enumerate(images))
        if len({np.shape(image) for image in images}) > 1:
            raise mixed_images(read)
        read += len(images)
        stacked = torch.stack(images) if torch.is_tensor(images[0]) else np.stack(images)
        yield stacked, np.stack([y.cpu() if torch.is_tensor(y) else y for y in labels])


def _framed(image: Any, framing: Framing, position: int) -> torch.Tensor:
    if isinstance(image, Image.Image):
        grey = image.mode in GREY_MODES
        return framing.but(channels=framing.channels or (1 if grey else 3)).picture(as_shown(image))
    pixels = read_pixels(
        (image if torch.is_tensor(image) else np.asarray(image))[None], offset=position
    )
    return framing.batch(Images(pixels, torch.zeros(1)).packed().tensor())[0]


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("The dataset must return (image, label) pairs.")
    return item[0], item[1]
