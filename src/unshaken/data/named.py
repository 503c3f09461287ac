"""The built-in data sets, such as cifar10, and their default settings."""

import gzip
import sys
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from unshaken.data.arrays import from_arrays
from unshaken.data.augment import FROM_FILES
from unshaken.data.folders import list_folder
from unshaken.data.images import Images
from unshaken.data.listing import Listing
from unshaken.data.npz import npz_splits
from unshaken.data.resize import Resize
from unshaken.data.source import Source
from unshaken.errors import InputError, first_line, listing, require
from unshaken.runtime.cache import cache_folder

HERE = Path(__file__).parent
SAMPLE = HERE / "sample" / "fashion-mnist.npz"
DIGITS = tuple("0123456789")
GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class Extent(NamedTuple):
    """An extent is the size of a data set, known without reading it."""

    training: int
    test: int
    shape: tuple[int, ...]
    classes: int


@dataclass(frozen=True)
class Named:
    """This describes a built-in data set: how to open it, its size and its defaults."""

    summary: str
    find: Callable[[str, Path], Source]
    """This takes the set's name and its folder."""
    extent: Extent
    usual: dict[str, Any]


def open_named(name: str, folder: Path | None) -> Source:
    named = NAMED_DATA[name]
    default = cache_folder() / "imagenet" if name.startswith("imagenet") else cache_folder()
    source = named.find(name, folder or default)
    return replace(
        source, name=f"{name}:{folder}" if folder else name, usual=named.usual, numbered=True
    )


def _sample(name: str, _: Path) -> Source:
    def read(load: Callable[[], Images]) -> Images:
        return replace(load(), class_names=GARMENTS)

    return Source.of_arrays({k: partial(read, v) for k, v in npz_splits(SAMPLE).items()}, name)


def _torchvision(kind: str, names: tuple[str, ...] | None, name: str, folder: Path) -> Source:
    def read(split: str) -> Images:
        data = _fetch(kind, split, name, folder)
        images = from_arrays(data.data, data.labels if kind == "SVHN" else data.targets)
        return replace(images, class_names=names or tuple(data.classes))

    return Source.of_arrays({split: partial(read, split) for split in ("train", "test")}, name)


def _fetch(kind: str, split: str, name: str, folder: Path) -> Any:
    from torchvision import datasets

    if kind == "SVHN":
        require("scipy", "svhn")
    which = {"split": split} if kind == "SVHN" else {"train": split == "train"}
    make = partial(getattr(datasets, kind), folder, **which)
    try:
        return make()  # first without a lock, since the folder may be read-only
    except (RuntimeError, OSError):
        pass
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{name}.lock"), redirect_stdout(sys.stderr):
            _unpack_idx_files(folder / kind / "raw")
            return make(download=True)
    except (RuntimeError, OSError, EOFError) as error:
        addresses, place = _manual_download(getattr(datasets, kind), folder)
        raise InputError(
            f"Could not download {name} ({first_line(error)}). Without a connection, fetch "
            f"{listing(addresses)} elsewhere, and put the files into {place}. To use another "
            f"folder, write {name}:FOLDER, or set UNSHAKEN_DATA."
        ) from None


def _unpack_idx_files(raw: Path) -> None:
    """Unpack MNIST-style archives. torchvision would reject recompressed ones, such as Debian's."""
    for archive in raw.glob("*-ubyte.gz"):
        with suppress(EOFError, gzip.BadGzipFile, zlib.error):  # left by a broken download
            archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))


def _manual_download(dataset: Any, folder: Path) -> tuple[list[str], Path]:
    """Return the URLs that torchvision downloads, and the folder where it expects the files."""
    if hasattr(dataset, "mirrors"):
        addresses = [dataset.mirrors[0] + file for file, _ in dataset.resources]
        return addresses, folder / dataset.__name__ / "raw"
    if hasattr(dataset, "split_list"):
        return [dataset.split_list[split][0] for split in ("train", "test")], folder
    return [dataset.url], folder


def _imagenet(resize: int, size: int, subset: bool, name: str, folder: Path) -> Source:
    found = list_folder(folder) if folder.is_dir() else Listing()
    if "val" not in found.splits:
        raise InputError(
            f"{folder} does not hold ImageNet, which cannot be downloaded without signing in at "
            "image-net.org. Unpack it into train/ and val/, each with a folder per class, and "
            f"write {name}:FOLDER."
        )
    order = tuple((HERE / "imagenet100.txt").read_text().split()) if subset else None
    if order:
        if missing := sorted({*order} - found.classes):
            raise InputError(f"{folder} lacks the classes {listing(missing)}.")
        found.classes = {*order}
    splits = {
        split: [pair for pair in found.splits[split] if pair[1] in found.classes]
        for split in found.splits.keys() & {"train", "val"}
    }
    source = Source.of_files(Listing(splits, found.classes), name, order)
    return replace(source, own_resize=lambda _: Resize(size=size, channels=3, kept=size / resize))


GREY, SMALL = (1, 28, 28), (3, 32, 32)
COLOUR = {"eps": {"linf": 8 / 255}, "mirror": True}
FBF_PHASES = [  # Wong et al. (2020): small images first, which are cheap
    {"start": 0, "shrink": 160, "image_size": 128, "batch_size": 512},
    {"start": 6 / 15, "shrink": 352, "image_size": 224, "batch_size": 224},
    {"start": 12 / 15, "image_size": 288, "batch_size": 128},
]
IMAGENET_SCALING = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
NAMED_DATA = {
    "sample": Named(
        "embedded: 10,000 + 1,000 images of Fashion-MNIST",
        _sample,
        Extent(10_000, 1_000, GREY, 10),
        {"eps": {"linf": 0.1}},
    ),
    "mnist": Named(
        "handwritten digits",
        partial(_torchvision, "MNIST", DIGITS),
        Extent(60_000, 10_000, GREY, 10),
        {"eps": {"linf": 0.3}},
    ),
    "fashion-mnist": Named(
        "grey garments",
        partial(_torchvision, "FashionMNIST", GARMENTS),
        Extent(60_000, 10_000, GREY, 10),
        {"eps": {"linf": 0.1}},
    ),
    "cifar10": Named(
        "small photos, 10 classes",
        partial(_torchvision, "CIFAR10", None),
        Extent(50_000, 10_000, SMALL, 10),
        COLOUR,
    ),
    "cifar100": Named(
        "the same, 100 classes",
        partial(_torchvision, "CIFAR100", None),
        Extent(50_000, 10_000, SMALL, 100),
        COLOUR,
    ),
    "svhn": Named(
        "house numbers",
        partial(_torchvision, "SVHN", DIGITS),
        Extent(73_257, 26_032, SMALL, 10),
        {"eps": {"linf": 8 / 255}, "augment": "none"},
    ),
    "imagenet100": Named(
        "100 classes of a local ImageNet folder",
        partial(_imagenet, 256, 224, True),
        Extent(128_000, 5_000, (3, 224, 224), 100),
        COLOUR | {"augment": FROM_FILES, "val": 0.2},
    ),
    "imagenet": Named(
        "ImageNet-1k, from a local folder",
        partial(_imagenet, 352, 288, False),
        Extent(1_281_167, 50_000, (3, 288, 288), 1000),
        {"eps": {"linf": 4 / 255}, "augment": FROM_FILES, "phases": FBF_PHASES, **IMAGENET_SCALING},
    ),
}
