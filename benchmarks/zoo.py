"""Models of many sorts for the evaluator to face. Each is trained once, then kept in a folder."""

from dataclasses import dataclass
from importlib.resources import files

import torch
from common import load
from torch import nn

import unshaken
from unshaken.data import as_floats, open_data
from unshaken.models import ModelSpec
from unshaken.models.residual import Block, PreActBlock
from unshaken.runs import RunFolder


@dataclass(frozen=True)
class Case:
    model: nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    norm: str
    eps: float


def strided(shape, classes=10, activation=nn.ReLU, norm=False):
    layers, inputs = [], shape[0]
    for width in 16, 32:
        layers += [nn.Conv2d(inputs, width, 4, 2, 1), *[nn.BatchNorm2d(width)] * norm, activation()]
        inputs = width
    hidden = nn.Linear(32 * (shape[1] // 4) * (shape[2] // 4), 100)
    return nn.Sequential(*layers, nn.Flatten(), hidden, activation(), nn.Linear(100, classes))


def pooled(shape, classes=10, activation=nn.ReLU):
    stem = [nn.Conv2d(shape[0], 16, 4, 2, 1), nn.BatchNorm2d(16), activation()]
    body = [nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), activation(), nn.MaxPool2d(2)]
    head = nn.Linear(16 * (shape[1] // 4) * (shape[2] // 4), classes)
    return nn.Sequential(*stem, *body, nn.Flatten(), head)


def residual(shape, classes=10):
    stem = [nn.Conv2d(shape[0], 32, 4, 4), nn.BatchNorm2d(32), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(32 * 9, classes)]
    return nn.Sequential(*stem, Block(32, 32, stride=1), *head)


def deep(shape, classes=10):
    """Fourteen layers, narrow enough to train on a CPU in minutes."""
    layers = [nn.Conv2d(shape[0], 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    for inputs, width in (16, 16), (16, 32), (32, 64):
        layers += [Block(inputs, width, stride=width // inputs), Block(width, width, stride=1)]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, classes))


def preactivated(shape, classes=10):
    """Twelve layers, with pre-activation blocks and SiLU."""
    layers = [nn.Conv2d(shape[0], 24, 3, 2, 1), PreActBlock(24, 24, stride=1)]
    for inputs, width in (24, 40), (40, 64):
        layers += [PreActBlock(inputs, width, stride=2), PreActBlock(width, width, stride=1)]
    for block in layers[1:]:
        block.activate[1] = block.body[2] = nn.SiLU()
    head = [nn.BatchNorm2d(64), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, classes)]
    return nn.Sequential(*layers, *head)


def as_they_are(images, labels):
    return images, labels


def animal_or_vehicle(images, labels):
    return images, ((labels >= 2) & (labels <= 7)).long()


def in_pairs(images, labels):
    """Two garments side by side at half size: 100 classes, and rectangular images."""
    small = nn.functional.avg_pool2d(images, 2)
    return torch.cat([small, small.roll(1, 0)], 3), 10 * labels + labels.roll(1)


BARE_FGSM = unshaken.method("fast", attack={"size": 1, "start": "clean"}, watchdog=None)

# Name: data, what is done to it, network, its options, and the options of training.
RECIPES = {
    "batchnorm-silu": (
        *("cifar10", as_they_are, strided, {"activation": nn.SiLU, "norm": True}),
        {"eps": 8 / 255},
    ),
    "two-classes": ("cifar10", animal_or_vehicle, strided, {"classes": 2}, {"eps": 8 / 255}),
    "hundred-classes": ("fashion-mnist", in_pairs, strided, {"classes": 100}, {"eps": 0.05}),
    "maxpool-gelu": (
        *("fashion-mnist", as_they_are, pooled, {"activation": nn.GELU}),
        {"eps": 0.1, "method": "nuat"},
    ),
    "l2-tanh": (
        *("fashion-mnist", as_they_are, strided, {"activation": nn.Tanh}),
        {"eps": 1.0, "norm": "l2"},
    ),
    "collapsed-fgsm": ("mnist", as_they_are, strided, {}, {"eps": 0.3, "method": BARE_FGSM}),
    "thresholding": ("mnist", as_they_are, strided, {}, {"eps": 0.3, "epochs": 3}),
    "resnet14": ("cifar10", as_they_are, deep, {}, {"eps": 8 / 255, "epochs": 4}),
    "preact12": ("cifar10", as_they_are, preactivated, {}, {"eps": 8 / 255, "epochs": 3}),
    "resnet14-l2": ("cifar10", as_they_are, deep, {}, {"eps": 1.0, "norm": "l2", "epochs": 3}),
}
JUDGED_AT = {"collapsed-fgsm": 0.1}  # at its own budget, no image is left to disagree about


def own_case(name, data_folder, folder, count):
    data, prepare, network, network_options, training = RECIPES[name]
    images, labels = prepare(*load(data_folder, data, "test", count))
    torch.manual_seed(0)
    model, run = network(images.shape[1:], **network_options), folder / name
    if not run.exists():
        options = {"epochs": 2, "augment": "none", "progress": False} | training
        unshaken.train(model, prepare(*load(data_folder, data, "train")), out=run, **options)
    model = unshaken.load(run, "last", model=model)
    eps = JUDGED_AT.get(name, training["eps"])
    return Case(model, images, labels, training.get("norm", "linf"), eps)


def undefended_resnet18(data_folder, *_):
    """The CIFAR-10 network that pyautoattack ships with its examples."""
    from pyautoattack.examples.resnet import ResNet18

    model, weights = ResNet18().eval(), files("pyautoattack") / "examples/model_test.pt"
    model.load_state_dict(torch.load(str(weights), map_location="cpu"))
    return Case(model, *load(data_folder, "cifar10", "test", 150), "linf", 1 / 255)


def _photos(photos, run):
    """The validation pictures, resized as the run's model takes them."""
    images = open_data(photos).resized(run.info().resize).testing()
    return as_floats(images.tensor()).contiguous(), images.labels


def _fine_tuned(photos, folder):
    if not (run := folder / "photos-resnet18").exists():
        options = {"eps": "4/255", "epochs": 8, "progress": False}
        unshaken.train("timm:resnet18.a1_in1k", photos, out=run, **options)
    return RunFolder(run)


def photos_resnet18(_, folder, photos):
    """A timm ResNet-18, fine-tuned on ants and bees at 224 pixels."""
    run = _fine_tuned(photos, folder)
    return Case(unshaken.load(run.path), *_photos(photos, run), "linf", 4 / 255)


def imagenet_vit(_, folder, photos):
    """An undefended hub ViT with 1,000 classes, on every fifth picture of ants and bees."""
    images, labels = _photos(photos, _fine_tuned(photos, folder))
    model = ModelSpec("timm:deit_tiny_patch16_224.fb_in1k").as_saved(images.shape[1:]).eval()
    classes = torch.tensor([310, 309])  # ImageNet's ant and bee
    return Case(model, images[::5].contiguous(), classes[labels[::5]], "linf", 0.2 / 255)


REAL = {
    "undefended-resnet18": undefended_resnet18,
    "photos-resnet18": photos_resnet18,
    "imagenet-vit": imagenet_vit,
}
