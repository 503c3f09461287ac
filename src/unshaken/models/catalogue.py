"""The built-in architectures and activations, by name."""

import re
from collections.abc import Callable
from functools import partial

from torch import nn

from unshaken.errors import InputError, choose
from unshaken.models import plain, residual
from unshaken.models.layers import Shape

Builder = Callable[..., nn.Module]
"""A builder takes the image shape, the class count and, for most networks, a width multiplier."""

MAX_DEPTH, MAX_WIDEN, MAX_QUICK_WIDTH = 124, 32, 512
QUICK = "quick-resnet-"


def _torchvision(name: str, shape: Shape, classes: int) -> nn.Module:
    from torchvision.models import get_model

    if shape[0] != 3:
        raise InputError("The ImageNet networks take colour images. Use small-cnn or resnet18.")
    return get_model(name, weights=None, num_classes=classes)


def _wide_resnet(depth: int, widen: int, nuat: bool = False) -> Builder:
    if depth % 6 != 4 or not 10 <= depth <= MAX_DEPTH or not 1 <= widen <= MAX_WIDEN:
        raise InputError(
            f"In wrn-DEPTH-WIDTH, the depth is 10, 16, 22 and so on up to {MAX_DEPTH}, "
            f"and the width runs from 1 to {MAX_WIDEN}."
        )
    return partial(residual.wide_resnet, depth=depth, widen=widen, nuat=nuat)


def _quick_resnet(width: int) -> Builder:
    if not 2 <= width <= MAX_QUICK_WIDTH:
        raise InputError(f"In quick-resnet-WIDTH, the width runs from 2 to {MAX_QUICK_WIDTH}.")
    return partial(residual.quick_resnet, width=width)


ARCHITECTURES: dict[str, tuple[Builder, str]] = {
    "small-cnn": (plain.small_cnn, "a few strided convolutions, for runs of seconds"),
    "quick-resnet-32": (_quick_resnet(32), "for runs of minutes; any quick-resnet-WIDTH works"),
    "m-lenet": (plain.m_lenet, "the NuAT paper's MNIST network"),
    "bb-mnist": (plain.bb_mnist, "a source of transfer attacks on MNIST"),
    "vgg11": (plain.vgg11, "VGG11 with BatchNorm, for small images"),
    "resnet18": (residual.resnet18, "ResNet-18 for small images"),
    "preact-resnet18": (residual.preact_resnet18, "the same, with pre-activation blocks"),
    "resnet18-nuat": (partial(residual.resnet18, nuat=True), "ResNet-18 as in NuAT's code"),
    "wrn-34-10": (_wide_resnet(34, 10), "Wide ResNet; any wrn-DEPTH-WIDTH works"),
    "wrn-34-10-nuat": (_wide_resnet(34, 10, nuat=True), "Wide ResNet as in NuAT's code"),
    "alexnet": (partial(_torchvision, "alexnet"), "AlexNet, for ImageNet-sized images"),
    **{
        f"imagenet-resnet{depth}": (
            partial(_torchvision, f"resnet{depth}"),
            f"ResNet-{depth}, for ImageNet-sized images",
        )
        for depth in (18, 34, 50)
    },
}

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
}


def can_narrow(name: str) -> bool:
    """Return whether the name takes a width multiplier, as in resnet18-x0.25."""
    return name.startswith(("m-lenet", "bb-mnist", "vgg11", "resnet18", "preact-", "wrn-"))


def usual_activation(name: str) -> str:
    return "silu" if name.startswith(QUICK) else "relu"


def build(name: str, shape: Shape, classes: int, activation: str | None = None) -> nn.Module:
    """Build a newly initialised network for images of this shape."""
    narrow = re.fullmatch(r"(.+)-x(0\.\d+)", name)
    name, share = (
        (narrow[1], [float(narrow[2])]) if narrow and can_narrow(narrow[1]) else (name, [])
    )
    if wide := re.fullmatch(r"wrn-(\d+)-(\d+)(-nuat)?", name):
        builder = _wide_resnet(int(wide[1]), int(wide[2]), nuat=bool(wide[3]))
    elif quick := re.fullmatch(rf"{QUICK}(\d+)", name):
        builder = _quick_resnet(int(quick[1]))
    else:
        builder, _ = choose("model", name, ARCHITECTURES)
    replacement = choose("activation", activation or usual_activation(name), ACTIVATIONS)
    network = builder(tuple(shape), classes, *share)
    for path, layer in list(network.named_modules()):
        if isinstance(layer, nn.ReLU):
            network.set_submodule(path, replacement())
    return network
