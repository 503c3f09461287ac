"""The model under test: examined first, then offered to attacks in a form they can work on."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from unshaken import losses, models
from unshaken.errors import InputError
from unshaken.evaluation import findings
from unshaken.evaluation.repairs import Repair, Repairing
from unshaken.runtime import Runtime, evaluation_mode
from unshaken.runtime.hardware import as_logits
from unshaken.threat import Threat

PROBE_IMAGES = 8
SEARCH_DRAWS, VERDICT_DRAWS = 8, 64  # passes averaged for a random model
USUAL_SPREAD = (5e-3, 500.0)  # between an image's highest and lowest logit


@contextmanager
def examined(
    model: nn.Module, images: Tensor, threat: Threat, batch_size: int | None = None
) -> Iterator["Subject"]:
    """The model as a `Subject` on the images' device. It has its own modes back afterwards."""
    in_training = any(layer.training for layer in model.modules())
    tensors = [*model.parameters(), *model.buffers()]
    if any(
        tensor.device != images.device
        or tensor.is_inference()
        or (tensor.is_floating_point() and tensor.dtype.itemsize < 4)
        for tensor in tensors
    ):
        model = copy.deepcopy(model).to(images.device, images.dtype)
    with evaluation_mode(model):
        subject = Subject(model, images[:PROBE_IMAGES], threat, batch_size)
        if in_training:
            subject.findings.append(findings.TRAINING_MODE)
        yield subject


class Subject:
    """Calling it gives logits of a usual size with a usable gradient, and counts the passes."""

    def __init__(
        self, model: nn.Module, probe: Tensor, threat: Threat, batch_size: int | None
    ) -> None:
        self.model, self.device = model, probe.device
        self.classes = models.count_classes(model, probe)
        self.passes = len(probe)
        """Images sent forward, plus images sent backward."""
        self.findings: list[str] = []
        self.margin_noise = 0.0
        self.blind = False
        """No repair gave it a gradient."""
        self._runtime = Runtime(probe.device)
        self._repair: Repair | None = None
        self._takes_log = False
        self._squashed = False
        self._scale = 1.0
        self._examine_outputs(probe)
        self._examine_gradient(torch.cat([probe, threat.around(probe).corner()]))
        self._choose_layout(probe)
        self.batch_size = batch_size or _usual_batch_size(probe, self.margin_noise > 0)

    def __call__(self, images: Tensor) -> Tensor:
        images = self._runtime.place(images)
        if self.blind and images.requires_grad:
            return self(images.detach()) + 0 * images[:, :1, 0, 0]
        if images.requires_grad:
            images = images.view_as(images)
            images.register_hook(self._watch_gradient)
        draws = SEARCH_DRAWS if self.margin_noise else 1
        with self._runtime.shortcuts():
            logits = self._mean([self._run(images)[1] for _ in range(draws)])
        if logits.requires_grad:
            logits.register_hook(lambda _: self._count(len(images) * draws))
        return logits

    @torch.no_grad()
    def judge(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own predictions in full precision (-1 for NaN), and their logits."""
        predictions, all_logits = [], []
        for batch in images.split(self.batch_size):
            draws = range(VERDICT_DRAWS if self.margin_noise else 1)
            passes = [self._run(batch.contiguous()) for _ in draws]
            logits = self._mean([logits for _, logits in passes])
            top, classes = (logits if self.margin_noise else passes[0][0]).max(1)
            predictions.append(classes.masked_fill(top.isnan(), -1))
            all_logits.append(logits)
        return torch.cat(predictions), torch.cat(all_logits)

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """One pass: the scores that decide the model's prediction, and logits to attack."""
        self._count(len(images))
        repair = self._repair if images.requires_grad else None
        # A model may change its input in place, so it gets a copy.
        given = (images.detach() if repair and repair.detached else images).clone()
        if repair is None and not self._squashed:
            scores = logits = as_logits(self.model(given), len(images))
        else:
            with Repairing(repair or Repair(), images) as self._last_pass:
                output = self.model(given)
            squash = self._last_pass.unsquashed(output) if self._squashed else None
            logits = as_logits(squash[1] if squash else output, len(images))
            # A lone probability is compared with a half, that is, its logit with zero.
            scores = logits if output.numel() == len(images) else as_logits(output, len(images))
        if self._takes_log:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        return scores, logits.to(images.dtype) * self._scale

    def _count(self, passes: int) -> None:
        self.passes += passes

    @staticmethod
    def _mean(draws: list[Tensor]) -> Tensor:
        return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)

    def _watch_gradient(self, gradient: Tensor) -> Tensor:
        """NaNs that the examination did not meet turn the repair on for all later passes."""
        if math.isfinite(gradient.sum()):
            return gradient
        if self._repair is None or not self._repair.deep:
            self._repair = Repair(deep=True)
            self.findings.append(findings.gradient_repaired("NaN"))
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    @torch.no_grad()
    def _examine_outputs(self, probe: Tensor) -> None:
        with Repairing(Repair(), probe) as seen:
            output = self.model(probe.clone())
        self._count(len(probe))
        scores = as_logits(output, len(probe)).float()
        if scores.isnan().any(1).all():
            raise InputError("The model's output is NaN on clean images. Check its weights.")
        if squash := seen.unsquashed(output):
            self._squashed = True
            self.findings.append(findings.squashed_output(squash[0]))
        elif _sums_to_one(scores) and output.numel() > len(probe):
            self._takes_log = True
            self.findings.append(findings.squashed_output("softmax"))
        elif _sums_to_one(scores.exp()):
            self.findings.append(findings.squashed_output("log_softmax"))

        logits, again = (self._run(probe)[1] for _ in range(2))
        finite = logits.nan_to_num(0.0, 0.0, 0.0)
        spread = float((finite.amax(1) - finite.amin(1)).median())
        if spread and not USUAL_SPREAD[0] < spread < USUAL_SPREAD[1]:
            self._scale = 10 / spread
            self.findings.append(findings.scaled_logits(spread))
        wobble = (logits - again).nan_to_num(0.0, 0.0, 0.0)
        if wobble.abs().max() > 1e-5 * finite.abs().max():
            # The gap between two passes varies as much as a margin does within one.
            deviation = float(wobble.square().mean().sqrt()) * self._scale
            self.margin_noise = 4 * deviation / math.sqrt(SEARCH_DRAWS)
            self.findings.append(findings.random_model(VERDICT_DRAWS))

    def _examine_gradient(self, probe: Tensor) -> None:
        self._repair = Repair()
        fault = self._gradient_fault(probe)
        if self._last_pass.rounded:
            self.findings.append(findings.ROUNDING)
        elif fault is None:
            self._repair = None
        if fault is None:
            return
        for self._repair in Repair(deep=True), Repair(deep=True, detached=True):
            if self._gradient_fault(probe) is None:
                self.findings.append(findings.gradient_repaired(fault))
                return
        self.blind, self._repair = True, None
        self.findings.append(findings.no_gradient(fault))

    def _gradient_fault(self, probe: Tensor) -> str | None:
        images = probe.detach().requires_grad_()
        try:
            logits = self._run(images)[1]
            margins = losses.margin(logits, logits.argmax(1))
            (gradient,) = torch.autograd.grad(margins.sum(), images)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return "absent"
        self._count(len(probe))
        if not gradient.isfinite().all():
            return "NaN"
        return None if gradient.any() else "zero"

    def _choose_layout(self, probe: Tensor) -> None:
        faster = replace(self._runtime, channels_last=True)
        self._count(2 * len(probe[:2]))
        if self._repair is None and faster.can_run(self.model, probe[:2]):
            self._runtime = faster


def _sums_to_one(values: Tensor) -> bool:
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-4).all())


def _usual_batch_size(images: Tensor, random: bool) -> int:
    """A multiple of the nuclear attack's group for small images, and modest for large ones."""
    values = 2**18 if images.device.type == "cpu" else 2**22
    size = min(512, max(16, values // images[0].numel() // (SEARCH_DRAWS if random else 1)))
    return size - size % losses.NUCLEAR_GROUP if size > losses.NUCLEAR_GROUP else size
