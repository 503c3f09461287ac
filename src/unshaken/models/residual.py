"""Residual networks: our quick family, the usual ones, and the variants in NuAT's code."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from unshaken.models.layers import Shape, conv_norm, narrowed, pooled_classifier

RESNET_WIDTHS = (64, 128, 256, 512)


class Block(nn.Module):
    """ResNet's basic block. `nuat` adds a ReLU before the sum, as NuAT's code does."""

    def __init__(self, inputs: int, outputs: int, stride: int, nuat: bool = False) -> None:
        super().__init__()
        body = [*conv_norm(inputs, outputs, stride=stride), nn.ReLU(), *conv_norm(outputs, outputs)]
        self.body = nn.Sequential(*body, *([nn.ReLU()] if nuat else []))
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*(conv_norm(inputs, outputs, 1, stride) if reshapes else []))
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.body(x) + self.shortcut(x))


class PreActBlock(nn.Module):
    """A pre-activation block. `nuat` adds biases, strides later and projects the raw input."""

    def __init__(self, inputs: int, outputs: int, stride: int, nuat: bool = False) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 1 if nuat else stride, 1, bias=nuat),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, stride if nuat else 1, 1, bias=nuat),
        )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=nuat) if reshapes else None
        self.projects_raw_input = nuat

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        if self.shortcut is not None:
            x = self.shortcut(x if self.projects_raw_input else activated)
        return self.body(activated) + x


def _network(
    stem: Sequence[nn.Module],
    inputs: int,
    block: Callable[[int, int, int], nn.Module],
    widths: Sequence[int],
    depth: int,
    head: Sequence[nn.Module],
) -> nn.Module:
    parts: OrderedDict[str, nn.Module] = OrderedDict(stem=nn.Sequential(*stem))
    for number, width in enumerate(widths, 1):
        first = block(inputs, width, 1 if number == 1 else 2)
        rest = [block(width, width, 1) for _ in range(depth - 1)]
        parts[f"group{number}"] = nn.Sequential(first, *rest)
        inputs = width
    return nn.Sequential(parts | {"head": nn.Sequential(*head)})


def quick_resnet(shape: Shape, classes: int, *, width: int) -> nn.Module:
    """Spend the arithmetic on small feature maps, where a short run gains most from it."""
    stride = 4 if max(shape[1:]) > 96 else 2
    stem = nn.Conv2d(shape[0], width, 4, stride, (4 - stride) // 2, bias=False)
    parts = OrderedDict[str, nn.Module](stem=nn.Sequential(stem, nn.BatchNorm2d(width), nn.ReLU()))
    inputs, side = width, max(shape[1:]) // stride
    while len(parts) < 3 or side > 7:
        outputs, side = min(2 * inputs, 8 * width), math.ceil(side / 2)
        block = Block(outputs, outputs, stride=1)
        nn.init.zeros_(block.body[-1].get_parameter("weight"))  # it starts as the identity
        group = nn.Sequential(*conv_norm(inputs, outputs, stride=2), nn.ReLU(), block)
        parts[f"group{len(parts)}"], inputs = group, outputs
    head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * inputs, classes))
    return nn.Sequential(parts | {"head": head})


def resnet18(shape: Shape, classes: int, share: float = 1, nuat: bool = False) -> nn.Module:
    widths = [narrowed(width, share) for width in RESNET_WIDTHS]
    stem = [*conv_norm(shape[0], widths[0]), nn.ReLU()]
    head = pooled_classifier(widths[-1], classes)
    return _network(stem, widths[0], partial(Block, nuat=nuat), widths, 2, head)


def preact_resnet18(shape: Shape, classes: int, share: float = 1) -> nn.Module:
    widths = [narrowed(width, share) for width in RESNET_WIDTHS]
    stem = [nn.Conv2d(shape[0], widths[0], 3, 1, 1, bias=False)]
    head = [nn.BatchNorm2d(widths[-1]), nn.ReLU(), *pooled_classifier(widths[-1], classes)]
    return _network(stem, widths[0], PreActBlock, widths, 2, head)


def wide_resnet(
    shape: Shape, classes: int, share: float = 1, *, depth: int, widen: int, nuat: bool
) -> nn.Module:
    widths = [narrowed(width * widen, share) for width in (16, 32, 64)]
    stem = [nn.Conv2d(shape[0], 16, 3, 1, 1, bias=nuat)]
    norm = nn.BatchNorm2d(widths[-1], momentum=0.9 if nuat else 0.1)
    head = [norm, nn.ReLU(), *pooled_classifier(widths[-1], classes)]
    network = _network(stem, 16, partial(PreActBlock, nuat=nuat), widths, (depth - 4) // 6, head)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and not nuat:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network
