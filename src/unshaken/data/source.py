"""Describe a data set before it is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from unshaken.data.images import Images
from unshaken.data.labels import numbered
from unshaken.data.listing import Listing
from unshaken.data.picture_files import Pictures, usual_resize
from unshaken.data.resize import Resize
from unshaken.errors import InputError
from unshaken.threats import Threat

Reader = Callable[[Resize | None], Images]


@dataclass(frozen=True)
class Source:
    """A source is data that is found but not yet read: a reader per split, and defaults."""

    splits: Mapping[str, Reader]
    """The keys are "train", "val" and "test", or "all" for data that is not split."""
    name: str | None = None
    """This name reopens the data from any working folder. Python objects have none."""
    usual: Mapping[str, Any] = field(default_factory=dict)
    """A built-in set has these defaults, under their config keys, plus `mirror`.

    `eps` has a budget for each norm that has a usual one.
    """
    own_resize: Callable[[int | None], Resize] | None = None
    """For pictures, this chooses a resize, given the model's channel count."""
    resize: Resize | None = None
    numbered: bool = False
    """The data has its own class numbers, which apply when the names cannot be matched."""
    check_for_training: Callable[[], None] = lambda: None
    from_folders: bool = False
    """The classes are folders, which other tools number in alphabetical order."""
    has_files: bool = False
    """Each image is a picture file of its own."""

    @classmethod
    def of_files(cls, listing: Listing, name: str, order: tuple[str, ...] | None = None) -> Self:
        """Open picture files. Classes are numbered in `order`, or else sorted by name."""

        def read(split: str, resize: Resize | None) -> Images:
            paths, words = zip(*listing.splits[split], strict=True)
            labels, names = numbered(words, listing.classes, order)
            assert resize is not None  # `first_of` finds one for files
            return Images(Pictures(paths, resize), labels, names)

        every = [path for split in sorted(listing.splits) for path, _ in listing.splits[split]]
        own_resize = partial(usual_resize, every)
        readers = {split: partial(read, split) for split in listing.splits}
        return cls(readers, name, {}, own_resize, from_folders=listing.from_folders, has_files=True)

    @classmethod
    def of_arrays(cls, splits: Mapping[str, Callable[[], Images]], name: str | None) -> Self:
        return cls({split: partial(_whole, read) for split, read in splits.items()}, name)

    @property
    def has_test_split(self) -> bool:
        """A validation split counts too: it is the test set if the data has no other."""
        return "test" in self.splits or "val" in self.splits

    def resized(self, resize: Resize | None) -> Self:
        return replace(self, resize=resize)

    def training(self) -> Images:
        self.check_for_training()
        return self.first_of("train", "all")

    def testing(self) -> Images:
        """Read the test split, or all of the data if it has none."""
        return self.first_of("test", "val", "all", "train")

    def first_of(self, *wanted: str) -> Images:
        for split in wanted:
            if split in self.splits:
                if self.own_resize:
                    return self.splits[split](self.resize or self.own_resize(None))
                return self.splits[split](self.resize)
        raise InputError(
            f"{self.name} has no training images. Add a train split, or x_train and y_train."
        )

    def threat(self, eps: object, norm: str) -> Threat:
        if eps is None and (eps := self.usual.get("eps", {}).get(norm.lower())) is None:
            raise InputError(
                'eps must be given: the attack budget, with pixels from 0 to 1. "8/255" is usual '
                'for small colour images under linf, "4/255" for photos, and 0.5 under l2.'
            )
        return Threat.parse(eps, norm)


def _whole(read: Callable[[], Images], resize: Resize | None) -> Images:
    return resize.lazily(read()) if resize else read()
