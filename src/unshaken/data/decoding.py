"""Decode a picture file into the pixels that an image viewer would show."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from unshaken.errors import InputError

MAX_PIXELS = 160_000_000
# Pillow knows more, but some of those, such as EPS, are opened by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
TURNS: dict[Any, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} million pixels"


class UnreadableError(InputError):
    """A picture cannot be decoded. The message gives the cause, and the caller adds the path."""


@contextmanager
def opened(file: str | IO[bytes]) -> Iterator[Image.Image]:
    """Open a picture lazily. Any failure inside the block becomes an `UnreadableError`."""
    Image.init()
    try:
        with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise UnreadableError(TOO_LARGE)
            yield picture
    except Image.DecompressionBombError:
        raise UnreadableError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableError("it is empty, or in no picture format that Pillow reads") from None
    except MemoryError:
        raise
    except Exception as error:  # each kind of damage surfaces as another exception
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None


def as_shown(picture: Image.Image, least_side: int | None = None) -> Image.Image:
    """Convert to an upright 8-bit L or RGB picture, with white behind any transparency.

    A large JPEG is decoded at a fraction of its size, but no smaller than `least_side`.
    """
    if not (picture.format or picture.info) and picture.mode in ("L", "RGB"):
        return picture  # nothing is left to do, as after an earlier call
    if least_side:
        picture.draft(None, (least_side, least_side))
    picture.load()  # which turns a TIFF upright, and removes its tag
    # Pillow's exif_transpose also rewrites the other tags, and fails on any of the wrong type.
    turn = TURNS.get(_orientation(picture))
    picture = picture.copy() if turn is None else picture.transpose(turn)
    picture.info = {key: picture.info[key] for key in picture.info.keys() & {"transparency"}}
    if picture.mode.startswith(("I", "F")):
        return _in_eight_bits(np.asarray(picture))
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


def upright_size(picture: Image.Image) -> tuple[int, int]:
    """Return the height and width that `as_shown` gives, from the header where that tells."""
    if picture.format == "TIFF" and _orientation(picture) in TURNS:
        picture.load()  # releases differ in whether its size is turned before that
    return picture.size if _orientation(picture) > 4 else (picture.height, picture.width)


def _orientation(picture: Image.Image) -> int:
    """Viewers show a picture as it is stored if its tag is damaged."""
    with suppress(Exception):
        if (value := picture.getexif().get(ExifTags.Base.Orientation, 1)) in TURNS:
            return int(value)
    return 1


def _in_eight_bits(values: np.ndarray) -> Image.Image:
    """Rescale to 8 bits. Pillow's own conversion would turn every level above 255 white."""
    white = 1 if values.dtype.kind == "f" else 2**16 - 1
    if not np.isfinite(values).all():
        raise UnreadableError("it has a NaN or infinite pixel")
    if values.min() < -1e-5 or values.max() > white + 1e-5:
        raise UnreadableError(
            f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}"
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
