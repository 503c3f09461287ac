"""Networks without skip connections."""

import math

from torch import nn

from unshaken.models.layers import Shape, conv_norm, narrowed, pooled_classifier


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    """Build a CPU-friendly CNN: strided convolutions down to 8 x 8, one more, a hidden layer."""
    inputs, height, width = shape
    layers: list[nn.Module] = []
    while not layers or max(height, width) > 8:
        outputs = 64 if layers else 32
        layers += [*conv_norm(inputs, outputs, stride=2), nn.ReLU()]
        inputs, height, width = outputs, math.ceil(height / 2), math.ceil(width / 2)
    layers += [*conv_norm(inputs, 64), nn.ReLU(), nn.Flatten()]
    # Without the norm, the papers' learning rate of 0.1 kills most hidden units in a few steps.
    hidden = [nn.Linear(64 * height * width, 128), nn.LayerNorm(128), nn.ReLU()]
    return nn.Sequential(*layers, *hidden, nn.Linear(128, classes))


def m_lenet(shape: Shape, classes: int, share: float = 1) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    first, second, units = (narrowed(size, share) for size in (32, 64, 512))
    for inputs, outputs in (channels, first), (first, second):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    hidden = [nn.Flatten(), nn.Linear(second * (height // 4) * (width // 4), units), nn.ReLU()]
    return nn.Sequential(*layers, *hidden, nn.Linear(units, classes))


def bb_mnist(shape: Shape, classes: int, share: float = 1) -> nn.Module:
    channels, height, width = shape
    maps = narrowed(64, share)
    convs = [nn.Conv2d(channels, maps, 5), nn.ReLU(), nn.Conv2d(maps, maps, 5), nn.ReLU()]
    features = maps * max(1, height - 8) * max(1, width - 8)
    hidden = [nn.Dropout(0.25), nn.Flatten(), nn.Linear(features, 128), nn.ReLU()]
    return nn.Sequential(*convs, *hidden, nn.Dropout(0.5), nn.Linear(128, classes))


def vgg11(shape: Shape, classes: int, share: float = 1) -> nn.Module:
    inputs = shape[0]
    layers: list[nn.Module] = []
    for stage in (64,), (128,), (256, 256), (512, 512), (512, 512):
        for outputs in (narrowed(width, share) for width in stage):
            layers += [*conv_norm(inputs, outputs), nn.ReLU()]
            inputs = outputs
        layers.append(nn.MaxPool2d(2, ceil_mode=True))  # rounding up lets 28 x 28 images through
    return nn.Sequential(*layers, *pooled_classifier(inputs, classes))
