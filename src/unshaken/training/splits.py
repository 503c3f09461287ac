"""Read a run's data, and part it into images to train on, to choose with, and to keep for later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshaken.config import FROM_PYTHON, Config, ResizeOptions
from unshaken.data import Images, Source, open_data
from unshaken.data.augment import FROM_FILES
from unshaken.data.labels import numbered_like
from unshaken.data.sampling import distinct, first_of_each_class
from unshaken.errors import InputError
from unshaken.runs import RunFolder
from unshaken.runs.folder import preprocessing_of

TEST_SHARE = 0.1  # held out for the verdict when the data has no test split
EXTRA_SHARE = 0.7  # of each batch, as in Wang et al. (2023)

Load = Callable[..., Images]
"""Checks the files behind images, and with `keep` keeps them decoded."""


@dataclass(frozen=True)
class Splits:
    """A run's training, validation and test images."""

    everything: Images
    """The data's training split, before any of it is held out."""
    training: Images
    validation: Images
    test: Images | None
    rows: dict[str, Tensor]
    """Of each split that is only a part of what was read."""
    settings: dict[str, Any]
    """How a config names the validation, test and extra images."""
    extra: Images | None = None
    """Their indices go on from those of `everything`."""

    def check(self, classes: int) -> None:
        for images in filter(None, (self.everything, self.validation, self.test)):
            images.check_labels(classes)
        if self.extra and self.extra.classes > classes:
            raise InputError(
                f"The extra images have {self.extra.classes} classes, and the model has {classes}. "
                "Leave out those of other classes."
            )

    def hashes(self) -> dict[str, str]:
        parts = {
            "data": self.everything,
            "val": self.validation,
            "test": self.test,
            "extra": self.extra,
        }
        return {name: images.digest() for name, images in parts.items() if images}


def split(
    source: Source,
    everything: Images,
    config: Config,
    given: Any,
    load: Load,
    *,
    needs_test: bool,
    most_validated: int | None,
    resumed: RunFolder | None,
) -> Splits:
    """`given` is validation data from Python. A resumed run keeps the rows that it began with."""
    if len(everything.labels.unique()) < 2:
        raise InputError("All training images have the same label. Give at least two classes.")
    everything = load(everything, keep=config.augment != FROM_FILES).packed()
    test, validation, val = _separate_splits(source, everything, config, given, load)
    sizes: dict[str, Any] = {"test": config.test, "val": val}
    if validation is None:
        sizes["val"] = config.val or source.usual.get("val")
    pool = validation or everything
    if resumed and everything.digest() == resumed.info().hashes["data"]:
        rows = resumed.split_rows(everything.labels, pool, most_validated)
        rows["val"] = rows["val"][rows["val"] < len(pool)]  # its digest will show the change
    else:
        rows = {"train": torch.arange(len(everything))}
        if test is None and (needs_test or config.test):
            sizes["test"] = config.test or _usual_test_size(everything.labels)
            rows["train"], rows["test"] = hold_out(everything, rows["train"], sizes["test"], True)
        if validation is None:
            sizes["val"] = sizes["val"] or usual_validation_size(len(rows["train"]))
            rows["train"], rows["val"] = hold_out(everything, rows["train"], sizes["val"], False)
        rows["val"] = _at_most(most_validated, pool, rows.get("val", torch.arange(len(pool))))
        rows["train"] = _at_most(config.limit, everything, rows["train"])
    test = everything.select(rows["test"]) if "test" in rows else test
    training = everything.select(rows["train"])
    return Splits(everything, training, pool.select(rows["val"]), test, rows, sizes)


def with_extra(
    splits: Splits,
    source: Source,
    config: Config,
    given: Any,
    load: Load,
    say: Callable[[str], None],
) -> Splits:
    """Add the extra images, apart from any copy of a validation or test image."""
    if given is None and config.extra is None:
        if config.extra_share:
            raise InputError("extra_share is the share of extra images. Give those as extra.")
        return splits
    own = splits.everything
    other = _resized_like(own, source, open_data(config.extra if given is None else given))
    extra = _like(own, other.training(), other, "extra")
    extra = load(extra, keep=config.augment != FROM_FILES).packed()
    extra = replace(extra, index=extra.indices + own.indices.max() + 1)
    judged = [each.fingerprints().flatten() for each in (splits.validation, splits.test) if each]
    leaks = torch.isin(extra.fingerprints(), torch.cat(judged)).any(1)
    if leaks.all():
        raise InputError("All of the extra images are validation or test images. Give others.")
    if leaks.any():
        say(f"{int(leaks.sum()):,} extra images are left out, as validation or test images too.")
        extra = extra.select((~leaks).nonzero().squeeze(1))
    chosen = {"extra": other.name or FROM_PYTHON, "extra_share": config.extra_share or EXTRA_SHARE}
    return replace(splits, extra=extra, settings=splits.settings | chosen)


def usual_validation_size(count: int) -> int:
    """A tenth of a small set, and 1,000 of a large one: enough to rank epochs, cheap to attack."""
    return max(1, min(count // 10, max(500, count // 50), 1000))


def hold_out(images: Images, rows: Tensor, size: float, is_test: bool) -> tuple[Tensor, Tensor]:
    """Of `rows`, those that stay and those that are held out. `size` is a count or a share.

    An image is held out once, and its copies go to neither side.
    """
    count = max(1, round(size * len(rows))) if size < 1 else int(size)
    labels = images.labels[rows]
    if not 0 < count <= len(rows) - len(labels.unique()):
        raise InputError(
            f"Cannot hold {count} of {len(rows)} images out and still train on every class. "
            "Use more images, or hold fewer out."
        )
    fingerprints = images.select(rows).fingerprints()[:, 0]
    originals = distinct(fingerprints)
    if not (spare := len(originals) - len(labels[originals].unique())):
        if is_test:
            raise InputError(
                "Each class has only copies of one image, so none is left to test on. Add images."
            )
        # Copies can still rank the epochs.
        fingerprints = originals = torch.arange(len(rows))
        spare = count
    held = originals[first_of_each_class(labels[originals], min(count, spare))]
    return rows[~torch.isin(fingerprints, fingerprints[held])], rows[held]


def _usual_test_size(labels: Tensor) -> float:
    """Enough for every class that has an image to spare."""
    classes = int((labels.bincount() > 1).sum())
    return TEST_SHARE if round(TEST_SHARE * len(labels)) >= classes else classes


def _at_most(count: int | None, images: Images, rows: Tensor) -> Tensor:
    return rows[first_of_each_class(images.labels[rows], count)] if count else rows


def _resized_like(training: Images, source: Source, other: Source) -> Source:
    return preprocessing_of(training.shape, source.resize, None).applied_to(
        other, ResizeOptions(), None
    )


def _like(training: Images, images: Images, origin: Source, what: str) -> Images:
    if images.shape != training.shape:
        raise InputError(
            f"The training images have shape {training.shape}, but the {what} images have "
            f"{images.shape}. Resize them to one size, or set image_size."
        )
    return numbered_like(images, training, origin.numbered, what)


def _separate_splits(
    source: Source, everything: Images, config: Config, given: Any, load: Load
) -> tuple[Images | None, Images | None, str | None]:
    """The test and validation images that need no holding out, and a name for the latter."""

    def beside(images: Images, keep: bool, origin: Source = source) -> Images:
        return load(_like(everything, images, origin, "validation or test"), keep=keep)

    test, on_test = None, config.select_on == "test"
    if source.has_test_split:
        if config.test:
            raise InputError(f"{source.name} has its own test split, so leave `test` out.")
        test = beside(source.testing(), on_test)
    elif on_test:
        raise InputError('select_on="test" needs data with a test split. Leave it out.')
    if on_test:
        return test, test, None
    if given is None and not isinstance(config.val, str):
        has_own = config.val is None and {"val", "test"} <= source.splits.keys()
        return test, beside(source.first_of("val"), True) if has_own else None, None

    other = open_data(config.val if given is None else given)
    if other.name is not None and other.name == source.name:
        raise InputError(
            "val names the training data. Leave it out, or give a number of images to hold out."
        )
    other = _resized_like(everything, source, other)
    validation = beside(other.first_of("val", "test", "all", "train"), True, other)
    shared = torch.isin(validation.fingerprints(), test.fingerprints()).any(1).sum() if test else 0
    if shared > len(validation) / 2:
        raise InputError(
            "val holds the test images, and images that choose the checkpoint cannot give the "
            'verdict. Leave val out, or set select_on to "test", which labels the result.'
        )
    return test, validation, other.name or FROM_PYTHON
