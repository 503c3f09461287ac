"""Work out which preprocessing and class names still apply once a user wraps a trained model."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from unshaken.models.inspection import parameter_type
from unshaken.models.preprocessing import ATTRIBUTE, Preprocessing
from unshaken.runtime import Runtime, duplicate, isolated
from unshaken.runtime.hardware import as_logits
from unshaken.runtime.outputs import logits_in

IMAGES = 4


def preprocessing_within(model: nn.Module) -> Preprocessing:
    """Observe a forward pass, since a wrapper may resize images or reorder classes."""
    if ATTRIBUTE in vars(model) or not _trained_parts(model):
        return Preprocessing.of(model)
    probe = duplicate(model).eval()
    preprocessing, *others = map(Preprocessing.of, parts := _trained_parts(probe))
    resize = preprocessing.resize
    if resize is None or any(other.resize != resize for other in others):
        return Preprocessing()
    calls: list[tuple[Tensor, Tensor]] = []
    device = next((p.device for p in probe.parameters()), torch.device("cpu"))
    with isolated(0, device), torch.no_grad(), ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(
                part.register_forward_hook(lambda _, x, z: calls.append((x[0], logits_in(z))))
            )
        shape = (IMAGES, resize.channels or 3, *resize.sides)
        images = torch.rand(shape, device=device, dtype=parameter_type(probe))
        try:
            output = Runtime(device).forward(probe, images)
        except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes other images
            return Preprocessing()
    if not calls or any(given.shape != images.shape for given, _ in calls):
        preprocessing = preprocessing.but(resize=None)
    inner = [as_logits(logits, len(logits)) for _, logits in calls]
    if len({logits.shape for logits in inner}) == 1:  # as in an ensemble
        means = (torch.stack(inner).mean(0), torch.stack(inner).softmax(2).mean(0))
        same_names = all(other.class_names == preprocessing.class_names for other in others)
        if same_names and any(ranks_alike(mean, output) for mean in means):
            return preprocessing
    return preprocessing.but(class_names=None)


def ranks_alike(logits: Tensor, scores: Tensor) -> bool:
    """Return whether `scores`, which may have ties, rank each image's classes as `logits` do."""
    if logits.shape != scores.shape:
        return False
    rises = scores.gather(1, logits.argsort(1)).diff(dim=1)
    return bool((rises >= 0).all() and (rises > 0).any())


def _trained_parts(model: nn.Module) -> list[nn.Module]:
    if ATTRIBUTE in vars(model):
        return [model]
    return [part for child in model.children() for part in _trained_parts(child)]
