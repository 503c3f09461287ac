"""What a model expects of its input, and what its outputs mean."""

from typing import Self

from torch import nn

from unshaken.data import Framing, Source
from unshaken.settings import Settings

ATTRIBUTE = "unshaken_intake"


class Intake(Settings):
    framing: Framing | None = None
    resizes_arrays: bool = True
    """False for a model that was trained on arrays as they came: its framing is for files only."""
    knows_resizing: bool = True
    """False if only the size is known, and the rest of `framing` is our default."""
    class_names: tuple[str, ...] | None = None
    synonyms: bool = False
    """Each name may list several words for its class, as ImageNet's do: "ant, emmet"."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(**vars(model).get(ATTRIBUTE, {}))

    def attach(self, model: nn.Module) -> nn.Module:
        """As plain values, so that the model can still be pickled and opened without us."""
        vars(model)[ATTRIBUTE] = self.model_dump()
        return model

    def frame(self, source: Source, size: object, channels: int | None) -> Source:
        """The source, set to give images as the model wants them. `size` overrides the size."""
        framing = self.framing
        if source.own_framing:
            framing = framing or source.own_framing(channels)
        elif not self.resizes_arrays and size is None:
            framing = None
        if size is not None:
            framing = framing.but(size=size) if framing else Framing(size=size)
        return source.framed(framing)
