"""Keep a model's preprocessing with the model."""

from typing import Any, Self

from torch import nn

from unshaken import migrations
from unshaken.config import ResizeOptions
from unshaken.data import Resize, Source
from unshaken.errors import InputError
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

    def applied_to(self, source: Source, given: ResizeOptions, channels: int | None) -> Source:
        """Make the source yield images as the model expects them, or as the user states."""
        resize = self.resize
        if source.own_resize:
            resize = resize or source.own_resize(channels)
        elif not self.resizes_arrays and given == ResizeOptions():
            resize = None
        return source.resized(overridden(resize, given))


def overridden(resize: Resize | None, given: ResizeOptions) -> Resize | None:
    """A stated resize or crop replaces the model's whole geometry, and holds for every image."""
    if given.resize or given.crop:
        kept = resize.model_dump(include={"channels", "interpolation"}) if resize else {}
        resize = Resize(**_geometry(given), **kept, library="pillow", skips_right_size=False)
    elif given.image_size:
        resize = resize.but(size=given.image_size) if resize else Resize(size=given.image_size)
    if not (given.interpolation or given.resize_library):
        return resize
    if resize is None:
        raise InputError("interpolation and resize_library need a size. Give resize as well.")
    resize = resize.but(
        interpolation=given.interpolation or resize.interpolation,
        library=given.resize_library or resize.library or "pillow",
    )
    if (resize.library, resize.interpolation) == ("opencv", "lanczos"):
        raise InputError("OpenCV's lanczos cannot be matched. Resize the images yourself.")
    # Code that crops an OpenCV array divides with //, and torchvision rounds.
    return resize.but(corner_rounding="down") if resize.library == "opencv" else resize


def _geometry(given: ResizeOptions) -> dict[str, Any]:
    size = given.crop or given.image_size or given.resize
    final = Resize(size=size)
    if given.image_size and Resize(size=given.image_size) != final:
        raise InputError("crop and image_size both set the final size. Give only one.")
    if given.resize is None:
        return {"size": size, "fit": "crop-only"}
    stretch = not isinstance(given.resize, int)
    pairs = zip(final.sides, Resize(size=given.resize).sides, strict=True)
    return {"size": size, "stretch": stretch, "shares": [side / whole for side, whole in pairs]}
