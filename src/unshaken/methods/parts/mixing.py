"""CutMix (Yun et al., 2019), which Rebuffi et al. (2021) showed to delay robust overfitting."""

import torch
from torch import Tensor

from unshaken.methods.hooks import Context, Hook, Part
from unshaken.methods.step import Step
from unshaken.runtime import isolated
from unshaken.settings import Proportion

MIXED_IMAGES, MIXED_LABELS = "mixed images", "mixed labels"  # in a step's notes


class CutMix(Part):
    """Before the attack, paste a box from another image, and mix the labels by area."""

    share: Proportion = 1.0
    """The share of the images that get a box."""

    def build(self, context: Context) -> Hook:
        return _CutMixHook(self)

    def boxes(self, images: Tensor) -> Tensor:
        """A mask for each image. Its area is uniform, before the image's edges cut it."""
        area, chance, *centres = torch.rand(4, len(images), 1, device=images.device)
        reach = area.sqrt() / 2 * (chance < self.share)
        rows, columns = (
            ((torch.arange(side, device=images.device) + 0.5) / side - centre).abs() < reach
            for side, centre in zip(images.shape[2:], centres, strict=True)
        )
        return rows[:, None, :, None] & columns[:, None, None, :]


class _CutMixHook(Hook):
    """It mixes before the step, because other parts may read the clean images there already."""

    def __init__(self, part: CutMix) -> None:
        self.part, self._classes = part, 0

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        images = step.images["clean"]
        if not self._classes:
            with isolated(0, images.device):
                self._classes = step.network.evaluating(images[:2]).shape[1]
        boxes, labels = self.part.boxes(images), step.label_probabilities(self._classes)
        pasted = boxes.to(labels.dtype).mean((1, 2, 3))[:, None]
        # The batch is shuffled, so each image's neighbour is as good a partner as any.
        step.notes[MIXED_IMAGES] = step.network.runtime.place(
            images.roll(1, 0).where(boxes, images)
        )
        step.notes[MIXED_LABELS] = labels.lerp(labels.roll(1, 0), pasted)
        self.before_attack(step)

    def before_attack(self, step: Step) -> None:
        step.images["clean"] = step.notes[MIXED_IMAGES]
        step.relabel(step.notes[MIXED_LABELS])
