"""Small models and data for the tests."""

from pathlib import Path

import torch
from PIL import Image
from torch import nn

import unshaken
from unshaken.methods.presets import PRESETS

UNDER_LINF = [name for name in PRESETS if name != "gaussian"]


def patterns(count, classes=10, shape=(3, 8, 8), seed=0, noise=0.15):
    """Noisy copies of one random picture per class. Every seed has the same pictures."""
    pictures = torch.rand(classes, *shape, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randperm(count, generator=generator) % classes
    images = pictures[labels] + noise * torch.randn(count, *shape, generator=generator)
    return (images.clamp(0, 1) * 255).round() / 255, labels


def tiny_cnn(classes=10, shape=(3, 8, 8), norm=True, seed=0):
    torch.manual_seed(seed)
    features = 8 * (shape[1] // 2) * (shape[2] // 2)
    return nn.Sequential(
        nn.Conv2d(shape[0], 8, 4, 2, 1),
        nn.BatchNorm2d(8) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(features, classes),
    )


class Around(nn.Module):
    """A model with a function before it and another after it."""

    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after
        self.eval()

    def forward(self, x):
        return self.after(self.model(self.before(x)))


class PassCounter:
    """Counts the images that go forward and backward through a model, and through its copies."""

    def __init__(self, model):
        self.forward = self.backward = 0

        def count_backward(gradient):
            self.backward += len(gradient)

        def count_forward(_, inputs, output):
            self.forward += len(output)
            if output.requires_grad:
                output.register_hook(count_backward)

        model.register_forward_hook(count_forward)

    @property
    def total(self):
        return self.forward + self.backward


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def save_folder(folder, images, labels, names=None, suffix="png"):
    """One file per image, in a folder per class."""
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        place = Path(folder, names[label] if names else str(label))
        place.mkdir(parents=True, exist_ok=True)
        pixels = (image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
        Image.fromarray(pixels).save(place / f"{number:04}.{suffix}")


def teacher_for(method):
    """A teacher if the method needs one. It leaves the random state alone."""
    if not unshaken.method(method).needs_teacher:
        return None
    with torch.random.fork_rng(devices=[]):
        return tiny_cnn(seed=7)


def brief_methods():
    """The presets, and a few mixtures. Two steps of an attack or a search show all that ten do."""
    methods = {}
    for name in UNDER_LINF:
        if name == "ibp":  # it traces the model in each step, and so is never replayed
            continue
        method = PRESETS[name]
        if getattr(method.attack, "steps", 1) > 2:
            method = method.but(attack={"steps": 2})
        if method.perturbation and method.perturbation.rounds > 2:
            method = method.but(perturbation={"rounds": 2})
        methods[name] = method
    return methods | {
        "adam": methods["fbf"].but(optimiser={"kind": "adam"}, lr=0.005),
        "muon in a cycle": methods["nuat-wa"].but(optimiser={"kind": "muon"}, lr=0.01),
        "mixed": methods["nuat-hybrid"].but(mixing={}),
        "cosine": methods["fgsm"].but(schedule={"kind": "cosine", "peak": 0.1}),
        "warming up": methods["fast"].but(clean_start=0.25, warmup=0.75),
        "often audited": methods["fast"].but(watchdog={"every": 2, "tolerance": 1, "collapse": 1}),
        "escalating": methods["fast"].but(watchdog={"every": 12, "tolerance": 0, "collapse": 0.01}),
        "alarmed": methods["nuat-hybrid"].but(attack={"bar": (2, 2)}),
    }


def codes(result):
    return [finding.code for finding in result.findings]


def untimed(history):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in history]


def lowest_linear_margins(weight, bias, images, labels, threat):
    """Per image, in closed form: each pixel moves against its weight as far as it may."""
    x = images.flatten(1).double()[:, None]
    slope = (weight[labels][:, None] - weight).double()
    room = torch.where(slope > 0, x, 1 - x)
    if threat.norm == "linf":
        move = room.clamp(max=threat.eps)
    elif threat.norm == "l1":  # the steepest pixels first
        order = slope.abs().argsort(2, descending=True)
        ranked = room.gather(2, order)
        move = room.scatter(
            2, order, (threat.eps - ranked.cumsum(2) + ranked).clamp(0 * ranked, ranked)
        )
    else:  # in proportion to its weight, by a factor that uses up the budget
        low, high = torch.zeros_like(slope[..., :1]), torch.full_like(slope[..., :1], 1e5)
        for _ in range(70):
            move = torch.minimum(room, (middle := (low + high) / 2) * slope.abs())
            over = move.norm(dim=2, keepdim=True) > threat.eps
            low, high = low.where(over, middle), middle.where(over, high)
    margins = (slope * x - slope.abs() * move).sum(2) + (bias[labels][:, None] - bias)
    return margins.scatter(1, labels[:, None], torch.inf).amin(1)
