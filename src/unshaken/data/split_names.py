"""Recognise the common names of the training, validation and test splits."""

import re

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
OTHER_WORDS = {"trainval": "train", "eval": "val", "evaluation": "val", "holdout": "test"}


def split_named(name: str) -> str | None:
    """Return the split that a name stands for, also within one like seg_train or PublicTest."""
    if name.casefold() in SPLITS:
        return SPLITS[name.casefold()]
    words = re.findall(
        r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", re.sub(r"(?i)(hold)[ _-](?=out)", r"\1", name)
    )
    stems = (re.sub(r"(set|data)$", "", word.lower()) for word in words)
    splits = {SPLITS.get(stem) or OTHER_WORDS.get(stem) for stem in stems} - {None}
    return splits.pop() if len(splits) == 1 else None
