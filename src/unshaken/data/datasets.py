"""Read a `DataLoader`, or anything that has items, once, in bounded memory."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, takewhile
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
from unshaken.data.picture_files import SURVEYED, resize_for
from unshaken.data.resize import Resize
from unshaken.data.rows import image_and_label, label_names
from unshaken.errors import InputError

ITEMS_PER_BLOCK = 64
INDIRECT_MODES = ("P", "PA", "CMYK", "YCbCr", "1", "I;16")  # raw values are not colours


def from_dataset(data: Any, resize: Resize | None) -> Images:
    labels, index = [], None
    if isinstance(data, DataLoader):
        data, index = _in_order(data)

    def blocks() -> Iterator[Any]:
        for batch in data if isinstance(data, DataLoader) else _batches(data, resize):
            images, classes = image_and_label(batch)
            labels.append(np.asarray(classes.cpu() if torch.is_tensor(classes) else classes))
            yield images

    images = from_blocks(blocks(), labels)
    if index is not None and len(index) != len(images):  # its collate_fn drops or adds images
        index = None
    if resize and isinstance(data, DataLoader):  # items were resized as they were read
        images = resize.lazily(images)
    return replace(images, index=index, **({} if images.class_names else _class_names(data)))


def has_items(data: object) -> bool:
    kind = type(data)
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    is_array = hasattr(kind, "__array__") or isinstance(data, Mapping | bytes)
    return isinstance(data, Dataset | DataLoader) or (indexed and not is_array)


def lacks_labels(rows: Any) -> bool:
    """Hugging Face marks the test labels that a competition keeps to itself with -1."""
    first = islice(_items(rows), 1) if label_names(rows) else ()
    return any(image_and_label(row)[1] == -1 for row in first)


def picture_resize(rows: Any) -> Callable[[int | None], Resize] | None:
    """Rows of pictures get the default size that the same pictures would get as files."""
    images = (image_and_label(row)[0] for row in islice(_items(rows), SURVEYED))
    pictures = takewhile(lambda image: isinstance(image, Image.Image), images)
    if not (found := [(each.size[::-1], each.mode) for each in map(as_shown, pictures)]):
        return None

    def resize(channels: int | None) -> Resize:
        modes = (image_and_label(row, lambda picture: picture)[0].mode for row in _items(rows))
        return resize_for([size for size, _ in found], modes, channels)

    return resize


def refuse_randomness(data: Any) -> None:
    """Refuse random transforms and weighted samplers, since training reads each image only once."""
    if isinstance(data, DataLoader) and isinstance(data.sampler, WeightedRandomSampler):
        raise InputError(
            "The loader draws its images by weight. Training reads every image once and shuffles "
            "them itself, so pass the dataset."
        )
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset):
        return
    first, again = (
        [image_and_label(item)[0] for item in islice(_items(dataset), 16)] for _ in range(2)
    )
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
    """Return any class names. An ImageFolder's labels depend on the folders that it found."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if stated := label_names(data):
        return {"class_names": tuple(map(tidy, stated))}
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
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return iter(dataset)
    return (dataset[position] for position in range(len(dataset)))


def _batches(dataset: Dataset[Any], resize: Resize | None) -> Iterator[tuple[Any, Any]]:
    items, read = _items(dataset), 0
    while block := [image_and_label(item) for item in islice(items, ITEMS_PER_BLOCK)]:
        images, labels = zip(*block, strict=True)
        if resize and not read and not resize.channels and isinstance(images[0], Image.Image):
            modes = (
                getattr(image_and_label(item)[0], "mode", "")
                for item in _inspectable(dataset, block)
            )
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
