"""Two one-thread processes against one, on the same global batch, and the bytes that a step sends.

Times are of whole epochs after the first, with validation and checkpoints. "Ceiling" is what two
unrelated one-process jobs get done side by side: two cores may share more than their memory.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from common import arguments, table

import unshaken
from unshaken import models
from unshaken.distributed import Shard, World
from unshaken.runs import RunFolder

CASES = {
    "at, small-cnn": "--method at --limit 2560 --val 256",
    "at, small-cnn, float32, batch 512": "--method at --limit 1536 --val 128 --batch-size 512 "
    "--precision float32",
    "nuat-wa, resnet18-x0.25": "--method nuat-wa --model resnet18-x0.25 --limit 512 --val 64",
    "fast, small-cnn": "--method fast --limit 10240 --val 256",
}


def seconds_per_epoch(data, flags, devices):
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "unshaken", "train", "--data", data, *flags.split()]
        line += ["--eps", "8/255", "--epochs", "3", "--devices", str(devices), "--out", folder]
        # Only training is timed, so the verdict on 10,000 test images is not waited for.
        with subprocess.Popen(
            line, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.PIPE, text=True
        ) as process:
            next(text for text in process.stderr if text.startswith("epoch   3"))
            process.terminate()
            process.communicate()
        first, *_, last = RunFolder(folder).history()
    return (last["seconds"] - first["seconds"]) / 2


def bytes_per_step(method):
    """What each process hands to the collective operations, for ImageNet's ResNet-50."""
    sent = []

    class Counting(World):
        def add_up(self, tensor):
            sent.append(tensor.nbytes)
            return tensor

    model = models.build("imagenet-resnet50", (3, 32, 32), 1000)
    trainer = unshaken.Trainer(model, method, eps="4/255", batches=9)
    trainer.step(
        torch.rand(2, 3, 32, 32), torch.zeros(2).long(), share=Shard(Counting(size=2), 0, 2, 4)
    )
    return sum(sent)


def main():
    args = arguments(__doc__, cases=list(CASES))
    row = table("Case", "One process, s an epoch", "Two", "Speed-up", "Ceiling")
    for case in args.cases:
        epoch = partial(seconds_per_epoch, args.data / "cifar10.npz", CASES[case])
        one, two = epoch(1), epoch(2)
        with ThreadPoolExecutor(2) as jobs:
            ceiling = sum(one / seconds for seconds in jobs.map(epoch, (1, 1)))
        row(case, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}", f"{ceiling:.2f}")
    print()
    row = table("Method", "MB a step, ResNet-50")
    for method in "fast", "at", "nuat-wa", "at-awp", "mlcat-wp":
        row(f"`{method}`", f"{bytes_per_step(method) / 1e6:.1f}")


if __name__ == "__main__":
    main()
