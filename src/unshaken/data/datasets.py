"""Read a PyTorch `Dataset` or `DataLoader` once, in bounded memory."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from unshaken.data.arrays import from_blocks, mixed_images, read_pixels
from unshaken.data.decoding import GREY_MODES, as_shown
from unshaken.data.images import Images
from unshaken.data.labels import tidy
from unshaken.data.resize import Resize
from unshaken.errors import InputError

ITEMS_PER_BLOCK = 64
INDIRECT_MODES = ("P", "PA", "CMYK", "YCbCr", "1", "I;16")  # raw values are not colours


def from_dataset(data: Dataset[Any] | DataLoader[Any], resize: Resize | None) -> Images:
    labels, index = [], None
    if isinstance(data, DataLoader):
        data, index = _in_order(data)

    def blocks() -> Iterator[Any]:
        for batch in data if isinstance(data, DataLoader) else _batches(data, resize):
            images, classes = _pair(batch)
            labels.append(np.asarray(classes.cpu() if torch.is_tensor(classes) else classes))
            yield images

    images = from_blocks(blocks(), labels)
    if index is not None and len(index) != len(images):  # its collate_fn drops or adds images
        index = None
    return replace(images, index=index, **_class_names(data))


def refuse_randomness(data: Dataset[Any] | DataLoader[Any]) -> None:
    """Refuse random transforms and weighted samplers, since training reads each image only once."""
    if isinstance(data, DataLoader) and isinstance(data.sampler, WeightedRandomSampler):
        raise InputError(
            "The loader draws its images by weight. Training reads every image once and shuffles "
            "them itself, so pass the dataset."
        )
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset):
        return
    first, again = ([_pair(item)[0] for item in islice(_items(dataset), 16)] for _ in range(2))
    if not all(map(np.array_equal, first, again)):
        raise InputError(
            "The dataset returns a different image each time it is asked. Training reads it once "
            "and augments on the device, so remove its random transforms and pass augment= instead."
        )


def _in_order(loader: DataLoader[Any]) -> tuple[DataLoader[Any], Tensor | None]:
    """Return a loader that neither shuffles nor drops images, and the dataset rows it yields."""
    if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return loader, None
    sampler: Any = loader.sampler
    if isinstance(sampler, RandomSampler | WeightedRandomSampler):
        sampler = None
    else:
        sampler = (
            sorted(sampler)
            if isinstance(sampler, SubsetRandomSampler)
            else [*dict.fromkeys(sampler)]
        )
    ordered = DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )
    return ordered, None if sampler is None else torch.tensor([int(row) for row in sampler])


def _class_names(data: Any) -> dict[str, Any]:
    """Return an ImageFolder's class names, since its labels depend on the folders it found."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    folders = sys.modules.get(
        "torchvision.datasets.folder"
    )  # slow to import, so use it only if loaded
    if folders and isinstance(data, folders.DatasetFolder) and data.target_transform is None:
        number = data.class_to_idx
        labels = sorted(number.values())
        if labels == [*range(len(number))] and {*data.targets} <= {*labels}:
            names = sorted(number, key=number.get)
            return {"class_names": tuple(tidy(str(name)) for name in names)}
    return {}


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    return (dataset[position] for position in range(len(dataset)))


def _batches(dataset: Dataset[Any], resize: Resize | None) -> Iterator[tuple[Any, Any]]:
    items, read = _items(dataset), 0
    while block := [_pair(item) for item in islice(items, ITEMS_PER_BLOCK)]:
        images, labels = zip(*block, strict=True)
        if resize and not read and not resize.channels and isinstance(images[0], Image.Image):
            modes = (getattr(_pair(item)[0], "mode", "") for item in _inspectable(dataset, block))
            grey = all(mode in GREY_MODES for mode in modes)
            resize = resize.but(channels=1 if grey else 3)
        if resize:  # one by one, since their sizes may differ
            images = tuple(
                _resized_image(image, resize, read + at) for at, image in enumerate(images)
            )
        images = tuple(
            as_shown(x) if isinstance(x, Image.Image) and x.mode in INDIRECT_MODES else x
            for x in images
        )
        if len({np.shape(image) for image in images}) > 1:
            raise mixed_images(read)
        read += len(images)
        stacked = torch.stack(images) if torch.is_tensor(images[0]) else np.stack(images)
        yield stacked, np.stack([y.cpu() if torch.is_tensor(y) else y for y in labels])


def _inspectable(dataset: Dataset[Any], first_block: list[Any]) -> Iterable[Any]:
    """Return every item, or only the first block of a stream, which reading would consume."""
    return first_block if isinstance(dataset, IterableDataset) else _items(dataset)


def _resized_image(image: Any, resize: Resize, position: int) -> torch.Tensor:
    if isinstance(image, Image.Image):
        return resize.picture(as_shown(image))
    pixels = read_pixels(
        (image if torch.is_tensor(image) else np.asarray(image))[None], offset=position
    )
    return resize.batch(pixels)[0]


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("The dataset must return (image, label) pairs.")
    return item[0], item[1]
