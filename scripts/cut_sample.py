"""Cut the embedded sample from the official Fashion-MNIST files.

apt-get install dataset-fashion-mnist
python scripts/cut_sample.py [FOLDER_OF_IDX_FILES]
"""

import gzip
import sys
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
SAMPLE = Path(__file__).parent.parent / "src/unshaken/data/sample/fashion-mnist.npz"
SPLITS = {"train": ("train", 10_000), "test": ("t10k", 1_000)}  # as many as fit in 5 MB


def read_idx(path, header_bytes):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def cut(folder):
    arrays = {}
    for split, (prefix, count) in SPLITS.items():
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        arrays |= {f"x_{split}": images[:count], f"y_{split}": labels[:count]}
    return arrays


if __name__ == "__main__":
    np.savez_compressed(SAMPLE, **cut(Path(sys.argv[1] if sys.argv[1:] else DEBIAN_FOLDER)))
    print(f"{SAMPLE}: {SAMPLE.stat().st_size:,} bytes")
