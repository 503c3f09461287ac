"""Turn whatever was passed as `data` into splits that load on demand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from unshaken.data.arrays import from_arrays
from unshaken.data.datasets import from_dataset, refuse_random_transforms
from unshaken.data.images import Images
from unshaken.data.npz import npz_splits
from unshaken.errors import InputError, unknown
from unshaken.threat import Threat

SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
NAMED_DATA = {"sample": "Fashion-MNIST (Zalando Research): 10,000 training and 1,000 test images"}
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(frozen=True)
class Source:
    splits: dict[str, Callable[[], Images]]
    """By "train", "val" and "test", or "all" for data that is not split."""
    name: str | None = None
    """What opens this data again from anywhere. Python objects have none."""
    usual_eps: float | None = None
    class_names: tuple[str, ...] | None = None
    check_for_training: Callable[[], None] = lambda: None

    @property
    def has_test_split(self) -> bool:
        """Without a test split of its own, the validation split is kept for the verdict."""
        return "test" in self.splits or "val" in self.splits

    def training(self) -> Images:
        self.check_for_training()
        return self._first_of("train", "all")

    def testing(self) -> Images:
        """The test split of data that has one, and otherwise all of it."""
        return self._first_of("test", "val", "all", "train")

    def threat(self, eps: object, norm: str) -> Threat:
        if eps is None and (self.usual_eps is None or norm.lower() != "linf"):
            raise InputError(
                'eps must be given: the attack budget, with pixels from 0 to 1. "8/255" is usual '
                "for small colour images under linf, and 0.5 under l2."
            )
        return Threat.parse(self.usual_eps if eps is None else eps, norm)

    def _first_of(self, *wanted: str) -> Images:
        for split in wanted:
            if split in self.splits:
                return self.splits[split]()
        raise InputError(f"{self.name} has no training images. Add x_train and y_train to it.")


def open_data(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, str | PathLike):
        return _open_named(data)
    if isinstance(data, Dataset | DataLoader):
        check = partial(refuse_random_transforms, data)
        return Source({"all": partial(from_dataset, data)}, check_for_training=check)
    if isinstance(data, tuple | list) and len(data) == 2:
        return Source({"all": partial(from_arrays, *data)})
    raise InputError(
        "data must be (images, labels), a Dataset, a DataLoader, an .npz file or a name, "
        f"not {type(data).__name__}."
    )


def _open_named(name: str | PathLike[str]) -> Source:
    if name == "sample":
        sample = _open_named(SAMPLE)
        return replace(sample, name="sample", usual_eps=0.1, class_names=FASHION_CLASSES)
    path = Path(name).expanduser()
    if path.is_file():
        return Source(npz_splits(path), str(path.resolve()))
    if path.is_dir():
        raise InputError(f"{path} is a folder. Save the images as an .npz file, and pass that.")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The data file {path} does not exist. Check its path.")
    raise unknown("data", name, [*NAMED_DATA, "FILE.npz"])
