"""The named networks, against their published sizes and their descriptions."""

import pytest
import torch
from torch import nn

from unshaken import InputError, models
from unshaken.models.residual import Block, PreActBlock

MNIST, CIFAR, IMAGENET = (1, 28, 28), (3, 32, 32), (3, 224, 224)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("m-lenet", MNIST, 10, 832 + 25_632 + 51_264 + 102_464 + 1_606_144 + 5_130),
        ("bb-mnist", MNIST, 10, 1_664 + 102_464 + 3_276_928 + 1_290),
        ("vgg11", CIFAR, 10, 9_231_114 - 2_752),  # the usual figure, less biases before BatchNorm
        ("resnet18", CIFAR, 10, 11_173_962),
        ("resnet18-nuat", CIFAR, 10, 11_173_962),
        ("preact-resnet18", CIFAR, 10, 11_172_170),
        ("wrn-28-10", CIFAR, 10, 36_479_194),
        ("wrn-34-10", CIFAR, 10, 46_160_474),
        ("wrn-34-10-nuat", CIFAR, 10, 46_160_474 + 16 + 11 * (160 + 320 + 640)),
        ("alexnet", IMAGENET, 1000, 61_100_840),
        ("imagenet-resnet18", IMAGENET, 1000, 11_689_512),
        ("imagenet-resnet34", IMAGENET, 1000, 21_797_672),
        ("imagenet-resnet50", IMAGENET, 1000, 25_557_032),
    ],
)
def test_a_network_has_its_published_size(name, shape, classes, parameters):
    with torch.device("meta"):
        model = models.build(name, shape, classes)
        assert model(torch.empty(2, *shape)).shape == (2, classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["small-cnn", "m-lenet", "vgg11", "resnet18", "wrn-10-1-nuat"])
@pytest.mark.parametrize("shape", [(1, 8, 8), MNIST, (3, 21, 50), IMAGENET])
def test_a_network_fits_itself_to_the_images(name, shape):
    with torch.device("meta"):
        assert models.build(name, shape, 7)(torch.empty(2, *shape)).shape == (2, 7)


def test_nuats_block_adds_only_non_negative_values():
    x = torch.rand(4, 8, 5, 5)
    assert (Block(8, 8, 1, nuat=True)(x) >= x).all() and not (Block(8, 8, 1)(x) >= x).all()


@pytest.mark.parametrize("nuat", [False, True])
def test_a_wide_block_projects_and_strides_as_its_variant_does(nuat):
    block, x = PreActBlock(4, 8, 2, nuat), torch.randn(3, 4, 6, 6)
    activated = block.activate(x)
    expected = block.body(activated) + block.shortcut(x if nuat else activated)
    assert torch.equal(block(x), expected)
    assert (block.body[0].stride[0], block.body[3].stride[0]) == ((1, 2) if nuat else (2, 1))


def test_wide_resnets_start_as_specified():
    plain, nuat = (models.build(name, CIFAR, 10) for name in ("wrn-10-4", "wrn-10-4-nuat"))
    assert plain.group3[0].body[0].weight.var().item() == pytest.approx(2 / (256 * 9), rel=0.02)
    assert (plain.head[0].momentum, nuat.head[0].momentum) == (0.1, 0.9)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_the_activation_is_a_setting(name):
    with torch.device("meta"):
        kinds = {type(layer) for layer in models.build(name, CIFAR, 10, "silu").modules()}
    assert nn.SiLU in kinds and nn.ReLU not in kinds


@pytest.mark.parametrize("name", ["wrn-33-10", "wrn-34-0", "wrn-1000000-10"])
def test_an_impossible_wide_resnet_is_refused(name):
    with pytest.raises(InputError, match="the depth is 10, 16"):
        models.build(name, CIFAR, 10)


@pytest.mark.parametrize(
    "name", ["m-lenet", "bb-mnist", "vgg11", "resnet18-nuat", "preact-resnet18", "wrn-34-10"]
)
def test_half_the_width_is_about_a_quarter_of_the_weights(name):
    with torch.device("meta"):
        whole, half = (models.build(each, CIFAR, 10) for each in (name, f"{name}-x0.5"))
        assert half(torch.empty(2, *CIFAR)).shape == (2, 10)
    sizes = [sum(p.numel() for p in model.parameters()) for model in (half, whole)]
    assert sizes[0] / sizes[1] == pytest.approx(0.5 if name == "bb-mnist" else 0.25, abs=0.01)
