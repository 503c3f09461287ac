"""What a model expects of its input, and what its outputs mean."""

from typing import Self

from torch import nn

from unshaken import migrations
from unshaken.data import Resize, Source
from unshaken.settings import Settings

ATTRIBUTE = "unshaken_intake"


class Preprocessing(Settings):
    resize: Resize | None = None
    resizes_arrays: bool = True
    """False for a model that was trained on arrays as they came: its framing is for files only."""
    knows_resizing: bool = True
    """False if only the size is known, and the rest of `framing` is our default."""
    class_names: tuple[str, ...] | None = None
    synonyms: bool = False
    """Each name may list several words for its class, as ImageNet's do: "ant, emmet"."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(**migrations.preprocessing(vars(model).get(ATTRIBUTE, {})))

    def attach(self, model: nn.Module) -> nn.Module:
        """As plain values, so that the model can still be pickled and opened without us."""
        vars(model)[ATTRIBUTE] = self.model_dump()
        return model

    def applied_to(self, source: Source, size: object, channels: int | None) -> Source:
        """The source, set to give images as the model wants them. `size` overrides the size."""
        resize = self.resize
        if source.own_resize:
            resize = resize or source.own_resize(channels)
        elif not self.resizes_arrays and size is None:
            resize = None
        if size is not None:
            resize = resize.but(size=size) if resize else Resize(size=size)
        return source.resized(resize)
