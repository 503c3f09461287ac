"""Time and peak memory of each data reader, at a usual size and at ten times that.

The files hold random 28 x 28 images. Each is read in a new process, and compared with the way that
people read it themselves, which keeps all of it in memory.
"""

import io
import multiprocessing
import pickle
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
from common import arguments, table, timed
from PIL import Image
from pyarrow import parquet

from unshaken.data import open_data

SIDE, PART = 28, 5000


def parts(count):
    pixels = np.random.default_rng(0).integers(0, 256, (PART, SIDE * SIDE), np.uint8)
    return pixels, np.arange(PART, dtype=np.uint8) % 10, count // PART


def idx(folder, pixels, labels, repeats):
    for name, array in ("images-idx3", pixels.reshape(-1, SIDE, SIDE)), ("labels-idx1", labels):
        shape = (repeats * PART, *array.shape[1:])
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + array.tobytes() * repeats)


def batches(folder, pixels, labels, repeats):
    batch = {"data": pixels.reshape(-1, SIDE, SIDE), "labels": labels.tolist()}
    for number in range(repeats):
        (folder / f"data_batch_{number}").write_bytes(pickle.dumps(batch))


def pixel_table(folder, pixels, labels, repeats):
    np.savetxt(text := io.StringIO(), np.column_stack([labels, pixels]), "%d", ",")
    headings = ",".join(["label", *(f"pixel{at}" for at in range(SIDE * SIDE))])
    (folder / "train.csv").write_text(f"{headings}\n{text.getvalue() * repeats}")


def shards(folder, pixels, labels, repeats):
    def encoded(image):
        Image.fromarray(image.reshape(SIDE, SIDE)).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue()}

    rows = pyarrow.table({"image": [*map(encoded, pixels)], "label": labels})
    parquet.write_table(pyarrow.concat_tables([rows] * repeats), folder / "train.parquet", 1000)


def decoded(file):
    cells = parquet.read_table(file)["image"].to_pylist()
    return np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in cells])


FORMATS = {
    "IDX": (idx, lambda file: np.fromfile(file, np.uint8)),
    "Pickled batches": (batches, lambda file: pickle.loads(file.read_bytes())),
    "CSV of pixels": (pixel_table, lambda file: np.loadtxt(file, np.uint8, None, ",", skiprows=1)),
    "Parquet": (shards, decoded),
}


def read(folder):
    _, seconds = timed(lambda: open_data(folder).training())
    status = Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) // 1024


def main():
    args = arguments(__doc__, counts=[20_000, 200_000])
    row = table("Format", "Images", "Seconds", "The peer's seconds", "Peak memory, MB")
    for name, (write, peer) in FORMATS.items():
        for count in args.counts:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                write(Path(folder), *parts(count))
                seconds, memory = process.submit(read, folder).result()
                _, theirs = timed(list, map(peer, Path(folder).iterdir()))
            row(name, f"{count:,}", f"{seconds:.1f}", f"{theirs:.1f}", memory)


if __name__ == "__main__":
    main()
