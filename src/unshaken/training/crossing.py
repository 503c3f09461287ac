"""Where a running attack first crosses the decision boundary, from logits it computes anyway."""

import torch
from torch import Tensor

from unshaken.attacks.gradient import Model
from unshaken.threat import per_image


class Crossing:
    def __init__(self, labels: Tensor, keep_points: bool) -> None:
        self.labels = labels
        self.keep_points = keep_points
        self.holding = torch.ones_like(labels, dtype=torch.bool)
        """Per image: every iterate so far was classified correctly."""
        self.step = torch.zeros_like(labels)
        """Per image: the first misclassified iterate, or the attack's length if there is none."""
        self._points: Tensor | None = None

    def watching(self, model: Model) -> Model:
        def watched(points: Tensor) -> Tensor:
            logits = model(points)
            if self.keep_points:
                self._points = self.examples(points.detach())
            self.holding = self.holding & (logits.argmax(1) == self.labels)
            self.step = self.step + self.holding
            return logits

        return watched

    def examples(self, latest: Tensor) -> Tensor:
        """The boundary examples: each image's first misclassified iterate, or else `latest`."""
        if self._points is None:
            return latest
        return latest.where(per_image(self.holding), self._points)
