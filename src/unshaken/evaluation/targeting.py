"""Attack towards one class, by showing the attacks a model with only two: the rest, and that."""

from typing import Any

import torch
from torch import Tensor

from unshaken.attacks.gradient import Model
from unshaken.data.labels import tidy
from unshaken.errors import InputError, choose
from unshaken.evaluation.target_model import TargetModel


class Towards:
    """Stands in for a `TargetModel`. Every image's label is 0, and the target is class 1."""

    def __init__(self, model: TargetModel, target: int) -> None:
        self._model, self._target, self.classes = model, target, 2
        self.with_gradient = self._narrowed(model.with_gradient)
        self.in_bfloat16 = model.in_bfloat16 and self._narrowed(model.in_bfloat16)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, images: Tensor) -> Tensor:
        return self.pair(self._model(images))

    def classify(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions, logits = self._model.classify(images)
        return (predictions == self._target).long(), self.pair(logits)

    def pair(self, logits: Tensor) -> Tensor:
        is_target = torch.arange(logits.shape[1], device=logits.device) == self._target
        return torch.stack(
            [logits.masked_fill(is_target, -torch.inf).amax(1), logits[:, self._target]], 1
        )

    def _narrowed(self, model: Model) -> Model:
        return lambda images: self.pair(model(images))


def class_number(target: int | str, names: tuple[str, ...] | None, classes: int) -> int:
    if isinstance(target, str):
        numbers = {name: number for number, name in enumerate(names or ())}
        if not numbers:
            raise InputError(f"The classes have no names, so give the number of {target!r}.")
        return choose("class", tidy(target), numbers)
    if target >= classes:
        raise InputError(f"target is {target}, and the model's classes are 0 to {classes - 1}.")
    return target
