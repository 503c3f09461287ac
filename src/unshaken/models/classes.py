"""Match the names of a data set's classes to the outputs of a model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from unshaken.data import Images
from unshaken.data.labels import relabelled, tidy, used_names
from unshaken.errors import InputError, listing
from unshaken.models.preprocessing import Preprocessing

Labels = Mapping[Any, int | str]
"""This maps a class in the data to a model output, given by its number or its name."""

SYNSET = r"n\d{8}"  # ImageNet's id of a class
ADVICE = "Say which output each class is: --labels cat=281,dog=beagle, or labels={...} in Python."


def matched(
    images: Images,
    preprocessing: Preprocessing,
    classes: int,
    given: Labels | None,
    numbered: bool = False,
) -> Images:
    """Relabel the images with the model's own class numbers.

    `numbered` says that the classes have well-known numbers, as in a named data set.
    """
    given = {tidy(str(name)): target for name, target in (given or {}).items()}
    if images.class_names is None:
        if not given:
            return replace(images, class_names=preprocessing.class_names)
        names = tuple(map(str, range(int(images.labels.max()) + 1)))
        images = replace(images, class_names=names)
    names, known = images.class_names or (), _Names(preprocessing)
    if unknown := [repr(name) for name in given if name not in names]:
        raise InputError(f"labels names {listing(unknown)}, but the data has {listing(names)}.")
    unnamed = {} if given else _by_convention(names, preprocessing, classes, numbered)
    numbers = {}
    for name in used_names(images):
        if name in given:
            numbers[name] = known.target(given[name], classes)
        elif name in unnamed:
            numbers[name] = unnamed[name]
        elif (number := known.find(name)) is not None:
            numbers[name] = number
    if lost := [repr(name) for name in used_names(images) if name not in numbers]:
        theirs = preprocessing.class_names
        hint = f", which are {listing(theirs, 3)}" if theirs else ""
        raise InputError(
            f"Cannot place {listing(lost)} among the model's {classes} classes{hint}. {ADVICE}"
        )
    called = {number: name for name, number in numbers.items()}
    fallback = tuple(called.get(number, str(number)) for number in range(classes))
    return relabelled(images, numbers, preprocessing.class_names or fallback)


def _by_convention(
    names: Sequence[str], preprocessing: Preprocessing, classes: int, numbered: bool
) -> dict[str, int]:
    """Guess the class numbers of names that cannot be looked up among the model's."""
    theirs = preprocessing.class_names
    synsets = all(re.fullmatch(SYNSET, name) for name in names)
    if theirs and (
        re.fullmatch(SYNSET, theirs[0])
        or set(names) & set(theirs)
        or not (synsets or "".join(names).isdecimal())
    ):
        return {}
    if (len(names) == classes and (synsets or not theirs)) or (
        numbered and not (theirs or synsets)
    ):
        return {name: number for number, name in enumerate(names)}
    if synsets and classes == 1000 and find_spec("timm"):
        from timm.data import ImageNetInfo

        return {name: number for number, name in enumerate(ImageNetInfo().label_names())}
    if theirs and "".join(theirs).isdecimal():  # other digits are other classes, not positions
        return {}
    return {name: int(name) for name in names if name.isdecimal() and int(name) < classes}


class _Names:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.exact: dict[str, list[int]] = defaultdict(list)
        self.plain: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(preprocessing.class_names or ()):
            self.exact[name].append(number)
            synonyms = name.split(",") if preprocessing.synonyms else []
            for word in {_plain(each) for each in (name, *synonyms)}:
                self.plain[word].append(number)

    def find(self, name: str) -> int | None:
        spellings = [_plain(name)]
        if self.preprocessing.synonyms:  # folders are often named in the plural
            plurals = ("s$", ""), ("es$", ""), ("ies$", "y")
            spellings += [re.sub(*ending, spellings[0]) for ending in plurals]
        found = next(filter(None, map(self.plain.get, spellings)), [])
        if len(found) > 1 and not self.preprocessing.synonyms:
            found = self.exact.get(name, found)
        if len(found) > 1:
            names = self.preprocessing.class_names or ()
            rivals = (f"{number} ({names[number]})" for number in found)
            raise InputError(f"{name!r} could be the model's class {' or '.join(rivals)}. {ADVICE}")
        return found[0] if found else None

    def target(self, target: int | str, classes: int) -> int:
        number = int(target) if str(target).isdecimal() else self.find(str(target))
        if number is None or number >= classes:
            raise InputError(
                f"The model has no class {target!r}. Its outputs are numbered 0 to {classes - 1}."
            )
        return number


def _plain(name: str) -> str:
    if name.isdecimal():  # folders are often padded with zeros, and lists are not
        return name.lstrip("0")
    return " ".join(re.sub("[_-]", " ", tidy(name).casefold()).split())
