"""Collect images without holding them all in memory."""

import math
import tempfile
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

IN_MEMORY_BYTES = 16 * 2**20


class ImageBuffer:
    """An append-only array of images that moves to a temporary file once it is large."""

    def __init__(self, image_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape = (0, *image_shape)
        self.dtype = dtype
        self._image_bytes = math.prod(image_shape) * dtype.itemsize
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._seeking = threading.Lock()  # batches are read ahead by another thread
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, images: Tensor) -> None:
        try:
            self._file.seek(len(self) * self._image_bytes)
            self._file.write(images.cpu().contiguous().numpy().data)
        except OSError as error:
            raise OSError(
                f"Cannot keep images in {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space, or set TMPDIR to a larger disk."
            ) from None
        self.shape = (len(self) + len(images), *self.shape[1:])

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Read the rows. A memory map would make the process grow with the file."""
        if isinstance(rows, slice):
            span = range(len(self))[rows]
            starts, count = [span.start], len(span)
        else:
            starts, count = rows.tolist(), len(rows)
        images = torch.empty(count, *self.shape[1:], dtype=self.dtype)
        if count:
            with self._seeking:
                for start, run in zip(starts, images.view(len(starts), -1).numpy(), strict=True):
                    self._file.seek(start * self._image_bytes)
                    self._file.readinto(run.data)
        return images

    def tensor(self) -> Tensor:
        """Return all images. If they are on disk, the tensor is memory-mapped."""
        if len(self) * self._image_bytes <= IN_MEMORY_BYTES:
            return self[:]
        self._file.flush()
        raw = np.memmap(self._file, np.uint8, mode="c")
        return torch.from_numpy(raw).view(self.dtype).view(self.shape)
