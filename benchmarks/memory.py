"""Peak memory and time of `unshaken eval`, as the number of images grows tenfold."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import arguments, load, table, timed
from torch import nn


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def peak_megabytes(command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def main():
    args = arguments(__doc__, counts=[10_000, 100_000])
    unshaken, name = [sys.executable, "-m", "unshaken"], f"{__file__}:network"
    images, labels = load(None, "sample", "train")
    pixels = (images * 255).round().byte().numpy()
    row = table("Images", "Peak memory, MB", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        run, data = Path(folder, "run"), Path(folder, "data.npz")
        peak_megabytes([*unshaken, "train", "--model", name, "--epochs=2", "--out", run, "--quiet"])
        for count in args.counts:
            rows = np.arange(count) % len(labels)
            np.savez(data, x=pixels[rows], y=labels.numpy()[rows])
            flags = ["--model", name, "--data", data, "--out", Path(folder, str(count)), "--quiet"]
            peak, seconds = timed(peak_megabytes, [*unshaken, "eval", run, *flags])
            row(f"{count:,}", f"{peak:,.0f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
