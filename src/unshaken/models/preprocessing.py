"""Keep a model's preprocessing with the model."""

from typing import Self

from torch import nn

from unshaken import migrations
from unshaken.data import Resize, Source
from unshaken.settings import Settings

ATTRIBUTE = "unshaken_intake"


class Preprocessing(Settings):
    """This says how a model's input is resized, and what its classes are called."""

    resize: Resize | None = None
    resizes_arrays: bool = True
    """This is False if the model trained on arrays as they came. Then only files are resized."""
    knows_resizing: bool = True
    """This is False if only the size is known, and the rest of `resize` is our default."""
    class_names: tuple[str, ...] | None = None
    synonyms: bool = False
    """Each name may list several words for its class, as ImageNet's do: "ant, emmet"."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(**migrations.preprocessing(vars(model).get(ATTRIBUTE, {})))

    def attach(self, model: nn.Module) -> nn.Module:
        """Store this on the model as plain values, so it unpickles without this package."""
        vars(model)[ATTRIBUTE] = self.model_dump()
        return model

    def applied_to(self, source: Source, size: object, channels: int | None) -> Source:
        """Make the source yield images as the model expects them. `size` overrides the size."""
        resize = self.resize
        if source.own_resize:
            resize = resize or source.own_resize(channels)
        elif not self.resizes_arrays and size is None:
            resize = None
        if size is not None:
            resize = resize.but(size=size) if resize else Resize(size=size)
        return source.resized(resize)
