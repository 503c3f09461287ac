"""Track the best point that an attack has tried for each image."""

import math

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks.gradient import Model
from unshaken.threats import per_image


class BestPoint:
    """Wraps a model, keeps each image's point of lowest margin, and skips broken images."""

    def __init__(self, model: Model, images: Tensor, labels: Tensor) -> None:
        self._model = model
        # On a random model, a margin must be this far below zero to stay negative in another pass.
        self._noise: float = getattr(model, "margin_noise", 0.0)
        self.labels = labels
        self.points = images
        self.margins = images.new_full((len(images),), math.inf)
        self.broken = torch.zeros_like(labels, dtype=torch.bool)
        self._logits: Tensor | None = None

    def __call__(self, points: Tensor, model: Model | None = None) -> Tensor:
        """`model` may stand in for the wrapped one, if it differs only in its gradient."""
        model = self._model if model is None else model
        rows = (~self.broken).nonzero().squeeze(1)
        if self._logits is None or len(rows) == len(points):
            logits = model(points)
        elif len(rows):
            logits = self._logits.index_copy(0, rows, model(points.index_select(0, rows)))
        else:
            logits = self._logits + 0 * points[:, :1, 0, 0]  # a caller may still ask for a gradient
        self._note(points.detach(), logits.detach())
        return logits

    @torch.no_grad()
    def query(self, points: Tensor) -> Tensor:
        return self(points)

    def _note(self, points: Tensor, logits: Tensor) -> None:
        margins = losses.margin(logits, self.labels)
        wrong = losses.misclassified(logits, self.labels)
        if self._noise:
            wrong &= ~(margins > -self._noise)
        closer = ((margins < self.margins) | wrong) & ~self.broken
        self.points = points.where(per_image(closer), self.points)
        self.margins = margins.where(closer, self.margins)
        self.broken = self.broken | wrong
        self._logits = logits
