"""Where a running attack first crosses the decision boundary, from logits it computes anyway."""

from typing import Literal

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks.gradient import Model
from unshaken.threats import per_image

BoundaryIterate = Literal["first-wrong", "last-right", "nearest"]
"""The first misclassified iterate, the one before it, or whichever has the margin nearer zero."""


class BoundaryTracker:
    """Watches an attack's passes, and keeps each image's boundary example."""

    def __init__(self, labels: Tensor, keep: BoundaryIterate | None) -> None:
        self.labels = labels
        self.keep = keep
        self.uncrossed = torch.ones_like(labels, dtype=torch.bool)
        """Per image: every iterate so far was classified correctly."""
        self.step = torch.zeros_like(labels)
        """Per image: the first misclassified iterate, or the attack's length if there is none."""
        self.has_watched = False
        self._points: Tensor | None = None
        self._lead = torch.full_like(labels, torch.inf, dtype=torch.float32)

    def watching(self, model: Model) -> Model:
        def watched(points: Tensor) -> Tensor:
            logits, self.has_watched = model(points), True
            right = logits.argmax(1) == self.labels
            if self.keep:
                self._note(points.detach(), logits.detach(), right)
            self.uncrossed = self.uncrossed & right
            self.step = self.step + self.uncrossed
            return logits

        return watched

    def examples(self, latest: Tensor) -> Tensor:
        """The boundary examples, with `latest` for the images that never crossed."""
        return self._replaced(latest, self.uncrossed)

    def _note(self, points: Tensor, logits: Tensor, right: Tensor) -> None:
        taken = self.uncrossed
        if self.keep == "last-right":
            taken = taken & right
        elif self.keep == "nearest":
            lead, self._lead = self._lead, losses.margin(logits, self.labels)
            taken = taken & (right | (-self._lead <= lead))
        self._points = self._replaced(points, taken)

    def _replaced(self, points: Tensor, rows: Tensor) -> Tensor:
        return points if self._points is None else points.where(per_image(rows), self._points)
