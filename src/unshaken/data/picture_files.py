"""Decode picture files in worker threads, and cache the pixels if there is disk space."""

import io
import math
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from unshaken.data import decoding
from unshaken.data.augment import WIDEST_ASPECT
from unshaken.data.decoding import UnreadableError
from unshaken.data.image_buffer import ImageBuffer
from unshaken.data.images import Images, Rows, block_size, fingerprint
from unshaken.data.resize import Box, Pair, Resize
from unshaken.distributed import SINGLE_PROCESS, World
from unshaken.errors import InputError, listing
from unshaken.progress import Display

T = TypeVar("T")

SURVEYED = 256  # pictures whose headers decide the default size
USUAL_SIDE, LARGEST_OWN_SIDE = 224, 512
OVERSAMPLING = 3  # decode JPEGs at this multiple of the target size, so fast decoding barely shows
CROP_AREA = 0.08, 1.0


class Pictures:
    """An image store that decodes and resizes one file per image."""

    dtype = torch.uint8

    def __init__(self, paths: Sequence[str], resize: Resize) -> None:
        self.paths, self.resize = list(paths), resize
        self.shape = (len(paths), resize.channels or 3, *resize.sides)
        self._hashes: list[bytes] = []
        self._fingerprints: Tensor | None = None
        self._decoded: ImageBuffer | None = None
        self._workers = torch.get_num_threads() + 1

    def hashes(self) -> list[bytes]:
        self._hashes = self._hashes or self._each(
            lambda p: sha256(_content(p)).digest(), self.paths
        )
        return self._hashes

    def fingerprints(self) -> Tensor:
        if self._fingerprints is None:
            self.check(Display(False), SINGLE_PROCESS, keep=False)
        assert self._fingerprints is not None
        return self._fingerprints

    def __getitem__(self, rows: Rows) -> Tensor:
        if self._decoded is not None:
            return self._decoded[rows]
        paths = self.paths[rows] if isinstance(rows, slice) else self._at(rows)
        return torch.stack(self._each(self._read_resized, paths))

    def check(self, display: Display, world: World, keep: bool) -> None:
        """Read every file, and raise an error naming the broken ones. `keep` caches the pixels."""

        def read(path: str) -> tuple[Tensor, tuple[bytes, tuple[int, ...]]]:
            shown = self._decode(io.BytesIO(content := _content(path)))
            pixels, digest = self.resize.picture(shown).contiguous(), sha256(content).digest()
            whole = b"".join(shown.tobytes("raw", band) for band in shown.getbands())
            of_file = int.from_bytes(digest[:8], "little", signed=True)
            return pixels, (digest, (fingerprint(pixels.numpy()), fingerprint(whole), of_file))

        room = shutil.disk_usage(tempfile.gettempdir()).free / 2 / world.local_size
        keep = all(world.all_gather(keep and math.prod(self.shape) <= room))
        decoded = ImageBuffer(self.shape[1:], self.dtype) if keep else None
        paths = self.paths if keep else self.paths[world.part_of(len(self.paths))]
        size, hashes, faults = max(4 * self._workers, block_size(self.shape[1:])), [], []
        with display.task("Reading pictures") as advance:
            for start in range(0, len(paths), size):
                results = list(self._map(read, paths[start : start + size]))
                faults += [each for each in results if isinstance(each, UnreadableError)]
                if not faults:
                    hashes += [of_picture for _, of_picture in results]
                    if decoded is not None:
                        decoded.append(torch.stack([pixels for pixels, _ in results]))
                advance(min(1, (start + size) / len(paths)))
        if not keep:
            parts = world.all_gather((hashes, faults))
            hashes, faults = ([each for part in parts for each in part[i]] for i in (0, 1))
        if faults:
            raise _unreadable(faults)
        self._hashes, self._decoded = [digest for digest, _ in hashes], decoded
        self._fingerprints = torch.tensor([fingerprints for _, fingerprints in hashes])

    def crops(self, rows: Tensor, draws: Tensor, resize: Resize, shrink: int | None) -> Tensor:
        """Cut a random crop from each whole picture. `shrink` first limits its shorter side."""
        seeds = [f"{row}" for row in draws.tolist()]
        return torch.stack(self._each(partial(_crop, resize, shrink), self._at(rows), seeds))

    def _at(self, rows: Tensor) -> list[str]:
        return [self.paths[row] for row in rows.tolist()]

    def _decode(self, file: str | io.BytesIO) -> Image.Image:
        least = None if self.resize.library else OVERSAMPLING * max(self.resize.sides)
        with decoding.opened(file) as picture:  # a library is matched to the pixel
            return decoding.as_shown(picture, least)

    def _read_resized(self, path: str) -> Tensor:
        return self.resize.picture(self._decode(path))

    def _each(self, read: Callable[..., T], paths: Sequence[str], *more: Iterable[Any]) -> list[T]:
        results = list(self._map(read, paths, *more))
        if faults := [each for each in results if isinstance(each, UnreadableError)]:
            raise _unreadable(faults)
        return results

    def _map(self, read: Callable[..., T], paths: Sequence[str], *more: Any) -> Iterator[Any]:
        """Yield each result or error in order. Threads help since Pillow releases the GIL."""

        def attempt(path: str, *arguments: Any) -> T | UnreadableError:
            try:
                return read(path, *arguments)
            except UnreadableError as fault:
                return UnreadableError(f"{path} ({fault})")

        jobs = list(zip(paths, *more, strict=True))
        size = math.ceil(len(jobs) / self._workers)
        runs = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        with ThreadPoolExecutor(self._workers) as workers:
            for results in workers.map(lambda run: [attempt(*job) for job in run], runs):
                yield from results


def read_files(images: Images, display: Display, world: World, keep: bool = True) -> Images:
    """Check that every file of the images can be decoded. Arrays are returned as they are."""
    if not isinstance(images.pixels, Pictures):
        return images
    pictures = Pictures(images.paths or [], images.pixels.resize)
    pictures.check(display, world, keep)
    return replace(images, pixels=pictures, rows=None)


def usual_resize(paths: Sequence[str], channels: int | None) -> Resize:
    surveyed = paths[:: max(1, len(paths) // SURVEYED)]
    modes = _from_headers([*surveyed, *paths], lambda picture: picture.mode)
    return resize_for([*_from_headers(surveyed, decoding.upright_size)], modes, channels)


def resize_for(sizes: list[Pair], modes: Iterable[str], channels: int | None) -> Resize:
    """Keep the pictures' size if they share a modest one, and use grey only if all are grey."""
    size = sizes[0] if sizes else (USUAL_SIDE, USUAL_SIDE)
    if len(set(sizes)) > 1 or max(size) > LARGEST_OWN_SIDE:
        size = (min(USUAL_SIDE, statistics.median_low(map(min, sizes))),) * 2
    if channels is None:
        channels = 1 if all(mode in decoding.GREY_MODES for mode in modes) else 3
    return Resize(size=size, channels=channels)


def _from_headers(paths: Sequence[str], read: Callable[[Image.Image], T]) -> Iterator[T]:
    for path in paths:
        with suppress(UnreadableError):  # it is named when the pictures are checked
            with decoding.opened(path) as picture:
                value = read(picture)
            yield value


def _content(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableError(error.strerror) from None


def _crop(resize: Resize, shrink: int | None, path: str, seed: str) -> Tensor:
    with decoding.opened(path) as picture:
        shown = decoding.as_shown(picture, shrink or 2 * OVERSAMPLING * max(resize.sides))
    if shrink and (scale := shrink / min(shown.size)) < 1:
        shown = shown.resize((round(shown.width * scale), round(shown.height * scale)))
    return resize.picture(shown, _random_box(*shown.size, random.Random(seed)))


def _random_box(width: int, height: int, rng: random.Random) -> Box | None:
    """Draw ImageNet's usual crop (Szegedy et al., 2015), or None if ten tries do not fit."""
    for _ in range(10):
        area = width * height * rng.uniform(*CROP_AREA)
        aspect = WIDEST_ASPECT ** rng.uniform(-1, 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across < width and down < height:
            left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
            return left, top, left + across, top + down
    return None


def _unreadable(faults: Sequence[UnreadableError]) -> InputError:
    count = "A picture" if len(faults) == 1 else f"{len(faults):,} pictures"
    return InputError(
        f"{count} cannot be read: {listing(map(str, faults), 10)}. Repair or remove each."
    )
