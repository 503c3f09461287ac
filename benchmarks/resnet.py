"""A step of `at` on ResNet-18, against a torchattacks loop and the matrix-product peak."""

import copy
from functools import partial

import peers
import torch
import torch.nn.functional as F
from common import arguments, fastest_of, table, timed
from torch.utils.flop_counter import FlopCounterMode

import unshaken
from unshaken import models
from unshaken.runtime import Runtime, reusing_memory

FORWARD_EQUIVALENTS = 10 * 2 + 3  # ten input gradients, then the weights' too


def peak_flops(dtype):
    """The better of PyTorch's two matrix products: BLAS, and oneDNN's as a 1 x 1 convolution."""
    side = 2048
    a = torch.randn(side, side, dtype=dtype)
    # As a real batch, or PyTorch hands the convolution to BLAS too.
    as_images = a.view(32, 8, 8, side).permute(0, 3, 1, 2), a.view(side, side, 1, 1)
    routes = {"mm": partial(torch.mm, a, a), "conv": partial(F.conv2d, *as_images)}
    return 2 * side**3 / min(fastest_of(6, routes).values())


def main():
    args = arguments(__doc__, images=128)
    images, labels = torch.rand(args.images, 3, 32, 32), torch.arange(args.images) % 10
    model = models.build("resnet18", (3, 32, 32), 10)
    with FlopCounterMode(display=False) as counter:
        model(images[:2])
    flops = counter.get_total_flops() / 2 * args.images * FORWARD_EQUIVALENTS

    peer = partial(peers.torchattacks_loop, copy.deepcopy(model), eps=8 / 255, epochs=1)
    peer(images[:2], labels[:2])
    _, peer_seconds = timed(peer, images, labels)
    row = table("Precision", "Seconds a step", "Speed against torchattacks", "Share of the peak")
    for precision in "float32", "auto":
        runtime = Runtime.tuned(ours := copy.deepcopy(model), images[:2], precision)
        trainer = unshaken.Trainer(ours, "at", eps=8 / 255, batches=10, runtime=runtime)
        with reusing_memory():
            trainer.step(runtime.place(images[:2]), labels[:2])
            _, seconds = timed(trainer.step, runtime.place(images), labels)
        share = flops / seconds / peak_flops(getattr(torch, runtime.precision))
        row(runtime.precision, f"{seconds:.1f}", f"{peer_seconds / seconds:.2f}", f"{share:.0%}")


if __name__ == "__main__":
    main()
