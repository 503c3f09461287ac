"""Certify the images of a chunk around its attacks, and hold the two to each other."""

import torch
from torch import Tensor

from unshaken import losses
from unshaken.certification.certifier import Certifier
from unshaken.errors import TrainingError
from unshaken.evaluation.verifier import Verifier
from unshaken.progress import Tick

AUDITED = 16  # of the images that intervals prove, those with the least to spare are attacked too
# Linear bounds are given up on once this many in a row miss by so many times the clean margin.
PATIENCE, HOPELESS = 5, 3


class Proofs:
    """Which of a verifier's images are proven robust. `labels` are their true classes."""

    def __init__(self, certifier: Certifier, verifier: Verifier, labels: Tensor) -> None:
        self.certifier, self.verifier, self.labels = certifier, verifier, labels
        self.certified, self._spared = torch.zeros_like(verifier.surviving), labels[:0]

    def before_attacks(self) -> None:
        """Intervals are cheaper than any attack, so the images that they prove are spared it."""
        verifier, rows = self.verifier, self.verifier.surviving.nonzero().squeeze(1)
        if not len(rows):
            return
        with verifier.stage("interval bounds"):
            images, labels = verifier.images[rows], self.labels[rows]
            self.certifier.check(images[:AUDITED])
            lowest = self.certifier.by_intervals(verifier.threat, images, labels)
            proven = rows[lowest > 0][lowest[lowest > 0].argsort()]
            self.certified[proven] = True
        self._spared = proven[AUDITED:]
        verifier.surviving[self._spared] = False

    def after_attacks(self, tick: Tick) -> None:
        verifier = self.verifier
        verifier.surviving[self._spared] = True
        open_rows = (verifier.surviving & ~self.certified).nonzero().squeeze(1)
        scale = verifier.target_model.scale
        clean = losses.margin(verifier.clean_logits, verifier.labels) / scale
        with verifier.stage("linear bounds"):
            misses = 0
            for done, row in enumerate(
                open_rows[verifier.margins[open_rows].argsort(descending=True)]
            ):
                lowest = self.certifier.by_lines(
                    verifier.threat, verifier.images[row], self.labels[row]
                )
                self.certified[row] = lowest > 0
                misses = misses + 1 if lowest < -HOPELESS * clean[row] else 0
                tick((done + 1) / len(open_rows))
                if misses == PATIENCE:
                    break
        if (self.certified & ~verifier.surviving).any():
            raise TrainingError(
                "An attack broke an image that was certified, so no figure is given. The model "
                "may not compute what its layers say. If it does, this is a fault in unshaken."
            )
