"""Channels-last is chosen only where PyTorch computes it rightly. CI also runs this under AVX2."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Around

from unshaken import models
from unshaken.runtime import Runtime, hardware

IMAGES = torch.rand(2, 3, 8, 8)


def shortcut(channels, stride=2):
    return nn.Sequential(nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 8, 1, stride), nn.Flatten())


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8, 3, 1, 1))

    def forward(self, x):
        return F.conv2d(x, self.weight, stride=2).flatten(1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "channels_last"),
    [
        (lambda: shortcut(6), False),
        (lambda: torch.jit.script(shortcut(6)), False),
        (Functional, False),
        (lambda: Around(nn.Flatten(), before=shortcut(3).forward), False),
        (lambda: shortcut(6, stride=1), True),
        (lambda: shortcut(16), True),
        (lambda: models.build("resnet18-x0.25", (3, 8, 8), 10), True),
    ],
)
def test_a_thin_strided_pointwise_convolution_gets_the_plain_layout(make, channels_last):
    assert Runtime.tuned(make(), IMAGES, "float32").channels_last == channels_last


def test_a_narrow_resnet_trains_and_is_attacked_on_avx2():
    script = """
import torch, unshaken
data = torch.rand(64, 3, 8, 8), torch.arange(64) % 4
run = unshaken.train("resnet18-x0.1", data, eps=0.03, epochs=2, batch_size=16, progress=False)
unshaken.evaluate(run.model, data, eps=0.03, suite="quick", progress=False)
"""
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=limited, timeout=200).returncode == 0


def test_apples_gpus_get_the_plain_layout(monkeypatch):
    assert not hardware.allows_channels_last(torch.device("mps"))
    example = IMAGES.to("meta")  # any device but the CPU
    model = shortcut(16).to("meta")
    assert Runtime.tuned(model, example, "float32").channels_last
    monkeypatch.setattr(hardware, "allows_channels_last", lambda _: False)
    assert not Runtime.tuned(model, example, "float32").channels_last
    assert model[0].weight.is_contiguous()
