"""The pairs of an image and a wrong class that a search has tried, and how close each has come."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken import losses
from unshaken.evaluation.verifier import Verifier, first_of_each

MAX_CLASSES = 16  # for each image, so that the cost does not grow with the model's classes
NOISE_PROBES = 32
PROBED_CLASSES = 8
OWN_ATTACK_GAIN = 0.3  # of the usual fall, over an attack on several classes at once


def pair_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the true logit minus each logit, with infinity for the true class and for NaN."""
    margins = losses.pick(logits, labels)[:, None] - logits
    return margins.nan_to_num_(math.inf, math.inf).scatter_(1, labels[:, None], math.inf)


@torch.no_grad()
def class_sensitivity(verifier: Verifier) -> Tensor:
    """Per image and class, how far noise usually moves the margin between two such classes.

    An unlikely class can be easy to reach, and this shows it without a gradient for each class.
    """
    model, labels = verifier.target_model, verifier.labels
    images = torch.arange(NOISE_PROBES, device=labels.device) % len(labels)
    noisy = verifier.threat.around(verifier.images[images]).corner()
    logits = torch.cat([model(batch) for batch in noisy.split(model.batch_size)])
    moves = (logits - verifier.clean_logits[images]).nan_to_num(0, 0, 0).T
    sizes = torch.cdist(moves[labels], moves)
    # Noise can miss what moves a class, so a low reading counts for little.
    return (sizes / sizes.mean()).nan_to_num(1.0).clamp_min(0.5)


class PairTable:
    """A search's progress. A pair is known by its position in `images` and `targets`."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.clean_margins = pair_margins(verifier.clean_logits, verifier.labels)
        """Per image and class, the margin on the clean image."""
        self.margins = self.clean_margins.clone()
        """Per image and class, the lowest margin at any point so far."""
        self.closest = verifier.images.clone()
        """Per image, the point where its margin was lowest."""
        self.images = self.targets = verifier.labels[:0]
        self.changes = verifier.images[:0].bfloat16()
        """Per pair, where its best gradient search ended, as a change to the image."""
        self._end_margins = self.margins[:0, 0]

    def add(self, images: Tensor, targets: Tensor) -> Tensor:
        """Add pairs, and return their positions."""
        if not len(images):
            return images
        self.images = torch.cat([self.images, images])
        self.targets = torch.cat([self.targets, targets])
        self.changes = F.pad(self.changes, (*[0] * 7, len(images)))
        self._end_margins = F.pad(self._end_margins, (0, len(images)), value=math.inf)
        return torch.arange(len(self.images) - len(images), len(self.images), device=images.device)

    def record_ends(self, pairs: Tensor, changes: Tensor, margins: Tensor) -> None:
        better = margins <= self._end_margins[pairs] + self.verifier.target_model.margin_noise
        self.changes[pairs[better]] = changes[better].to(self.changes)
        self._end_margins[pairs[better]] = margins[better]

    def record(self, images: Tensor, margins: Tensor, points: Tensor) -> None:
        """Note the lowest margins that an attack reached, and the point of the lowest of them."""
        self.margins.scatter_reduce_(0, images[:, None].expand_as(margins), margins, "amin")
        improved = first_of_each(images, margins.amin(1) <= self.margins[images].amin(1))
        self.closest[images[improved]] = points[improved]

    @property
    def surviving(self) -> Tensor:
        return self.verifier.surviving[self.images]

    @property
    def remaining(self) -> Tensor:
        """Per pair, the lowest margin so far."""
        return self.margins[self.images, self.targets]

    @property
    def reduction(self) -> Tensor:
        return (self.clean_margins[self.images, self.targets] - self.remaining).nan_to_num(0, 0, 0)

    @property
    def scale(self) -> Tensor:
        """Per pair, the reduction so far, raised to the average in case gradients mislead."""
        reduction = self.reduction
        usual = reduction[self.nearest].mean().nan_to_num(0.0)
        return reduction.clamp_min(usual + torch.finfo(reduction.dtype).tiny)

    @property
    def nearest(self) -> Tensor:
        """Per pair, whether it has the lowest margin of a surviving image's pairs."""
        remaining = self.remaining
        return (remaining <= self._per_image(remaining, "amin")[self.images]) & self.surviving

    @property
    def distance(self) -> Tensor:
        """Per pair, the remaining margin in units of `scale`, or infinity for a broken image."""
        distance = (self.remaining / self.scale).clamp_max(1e6)
        return distance.masked_fill(self.unmoved[self.images], 0).where(self.surviving, math.inf)

    @property
    def unmoved(self) -> Tensor:
        """Per image, whether no attack has lowered its margin, so that its distance is unknown.

        A few such images are normal if the logits cannot saturate, because all their units are off.
        """
        surviving = self.verifier.surviving
        flat = surviving & (self._per_image(self.reduction, "amax") <= 0)
        return flat & (self.verifier.target_model.may_saturate or 2 * flat.sum() > surviving.sum())

    def within_reach(self, reach: float, fewest: int) -> tuple[Tensor, Tensor]:
        """Return the untried pairs whose clean margin is below `reach` times its likely fall.

        If there are not `fewest` such pairs, the next closest make up the number.
        """
        most = min(MAX_CLASSES, self.margins.shape[1] - 1)
        room = most - self.images.bincount(minlength=len(self.margins))
        images = (self.verifier.surviving & (room > 0)).nonzero().squeeze(1)
        if not len(images) or not len(self.images):
            return images[:0], images[:0]
        ratio = (self.clean_margins / self._likely_fall()).clamp_max(1e6)
        ratio = ratio.where(self.clean_margins.isfinite(), math.inf)
        ratio[self.images, self.targets] = math.inf
        ratios, targets = ratio[images].topk(most, largest=False)
        ratios[torch.arange(most, device=room.device) >= room[images, None]] = math.inf
        if fewest:
            reach = max(reach, float(ratios.flatten().sort().values[:fewest][-1]))
        wanted = ((ratios <= reach) | self.unmoved[images, None]) & ratios.isfinite()
        return images[:, None].expand_as(targets)[wanted], targets[wanted]

    def untried_weights(self) -> Tensor:
        """Per image, weigh the few untried classes that look closest. The others get zero."""
        closeness = (self._sensitivity / self.clean_margins.clamp_min(1e-6)).square()
        closeness[self.images, self.targets] = 0
        weights, classes = closeness.topk(min(PROBED_CLASSES, closeness.shape[1]))
        weights /= weights.sum(1, keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)
        return torch.zeros_like(closeness).scatter_(1, classes, weights)

    def _likely_fall(self) -> Tensor:
        """Per image and class, add what an attack of its own would gain to the fall so far."""
        usual = self.reduction[self.nearest].mean() + torch.finfo(self.margins.dtype).tiny
        own_attack = OWN_ATTACK_GAIN * self.verifier.roughness**0.5 * usual * self._sensitivity
        return (self.clean_margins - self.margins).nan_to_num(0, 0, 0) + own_attack

    @cached_property
    def _sensitivity(self) -> Tensor:
        return class_sensitivity(self.verifier)

    def _per_image(self, values: Tensor, reduce: str) -> Tensor:
        empty = values.new_zeros(len(self.margins))
        return empty.scatter_reduce(0, self.images, values, reduce, include_self=False)
