"""The wrapper through which attacks see a model, and the checks that configure it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution

from unshaken import losses, models
from unshaken.attacks.estimates import best_amplitude, estimating
from unshaken.attacks.gradient import Model
from unshaken.errors import InputError
from unshaken.evaluation import findings
from unshaken.evaluation.averaging import SEARCH_DRAWS, STAGES, mean_logits
from unshaken.evaluation.batching import batching_on
from unshaken.evaluation.logit_reader import Inner, LogitReader
from unshaken.evaluation.quantised import Dequantised, is_quantised
from unshaken.evaluation.repairs import Repair, RepairingMode, repair_backward
from unshaken.evaluation.variants import FOLDING_PASSES, Variant, tolerates_bfloat16
from unshaken.findings import Finding
from unshaken.models.onnx_model import OnnxModel
from unshaken.runtime import Runtime, duplicate, evaluation_mode, keeping_buffers
from unshaken.runtime.hardware import at_least_two, call_model, has_bfloat16
from unshaken.runtime.precision import full_precision
from unshaken.threats import Threat

PROBE_IMAGES = 8
SHORTCUTS_FROM = 2**15  # values in a batch; below that, intercepting the calls costs more
NOISE_DEVIATIONS = 3  # how far the mean of a search's passes through a random model may be off
USUAL_SPREAD = (5e-3, 500.0)  # between an image's highest and lowest logit


@contextmanager
def examined(
    model: nn.Module, images: Tensor, threat: Threat, batch_size: int | None = None
) -> Iterator["TargetModel"]:
    """Yield the model as a `TargetModel` on the images' device, and restore it afterwards."""
    in_training = any(getattr(layer, "training", False) for layer in model.modules())
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InputError("The model has lazy layers without weights. Load its weights first.")
    if any(
        tensor.device != images.device
        or tensor.is_inference()
        or (tensor.is_floating_point() and tensor.dtype.itemsize < 4)
        for tensor in tensors
    ):
        model = duplicate(model).to(images.device, images.dtype)
    with evaluation_mode(model), keeping_buffers(model), full_precision():
        target_model = TargetModel(model, at_least_two(images[:PROBE_IMAGES]), threat, batch_size)
        if in_training:
            target_model.findings.append(findings.TRAINING_MODE)
        yield target_model


class TargetModel:
    """Wraps a model so that attacks get well-scaled logits and a usable gradient. Counts passes."""

    def __init__(
        self, model: nn.Module, probe: Tensor, threat: Threat, batch_size: int | None
    ) -> None:
        self.model, self.device = model, probe.device
        self.classes = models.count_classes(model, probe)
        self.passes = len(probe) + 2
        """The number of images in all forward passes, plus those in all backward passes."""
        self.findings: list[Finding] = []
        self.margin_noise = 0.0
        """How far a margin may be off, if the model is random or rounds to each batch's range."""
        self._is_random = self._judges_singly = False
        self.lacks_gradient = False
        """Whether the model has no gradient even after every repair."""
        self.batching, self.batch_size = batching_on(probe.device), 2
        self.with_gradient: Model = self
        """The same logits. If the model lacks a gradient, this estimates one, at great cost."""
        self.in_bfloat16: Model | None = None
        """This model in bfloat16, if that is safe and fast. Use it only for gradients."""
        self._repair, self._reader, self.scale = Repair.NONE, LogitReader(), 1.0
        if quantised := is_quantised(model, probe[:2]):
            self.model = Dequantised(model)
        self._variant = Variant(self.model, Runtime(self.device))
        varied = torch.cat([probe, threat.around(probe).corner()])
        self._examine_outputs(varied)
        self._examine_gradient(varied)
        self._examine_logits(probe)
        if quantised and not self.lacks_gradient:
            self.findings.append(findings.QUANTISED)
        if not (self._repair or self.lacks_gradient or quantised):
            self._choose_variants(probe, threat)
        self.batch_size = batch_size or self.batching.batch_size(self, probe, self._draws)
        if self.lacks_gradient:
            amplitude = best_amplitude(self, probe, self.batch_size)
            self.with_gradient = estimating(self, amplitude, self.batch_size)

    @property
    def _draws(self) -> int:
        return SEARCH_DRAWS if self._is_random else 1

    @property
    def may_saturate(self) -> bool:
        """Whether its logits are only the logarithms of probabilities."""
        return self._reader.saturates and self._reader.source is None

    @property
    def gives_one_probability(self) -> bool:
        return self._reader.squashed_by == "sigmoid" and self.classes == 2

    def probabilities(self, logits: Tensor) -> Tensor:
        """Undo any rescaling of the logits that `classify` returned."""
        return (logits / self.scale).softmax(1)

    def __call__(self, images: Tensor) -> Tensor:
        return self._logits_for_attack(self._variant, images)

    def _logits_for_attack(self, variant: Variant, images: Tensor) -> Tensor:
        count, images = len(images), self.batching.padded(at_least_two(images), self.batch_size)
        placed = (runtime := variant.runtime).place(images)
        if self.lacks_gradient and placed.requires_grad:
            return (self(placed.detach()) + 0 * placed[:, :1, 0, 0])[:count]
        if placed.requires_grad:
            if placed is images:
                placed = placed.clone()  # for the hook; a view would lose a grey image's layout
            placed.register_hook(self._watch_gradient)
        shortcuts = runtime.shortcuts() if placed.numel() >= SHORTCUTS_FROM else nullcontext()
        with runtime.precision_scope(), shortcuts:
            logits = _mean([self._run(placed, variant.module)[1] for _ in range(self._draws)])
        if logits.requires_grad:
            repair_backward(logits, self._repair)
            logits.register_hook(lambda _: self._count(len(images) * self._draws))
        return logits if len(logits) == count else logits[:count]

    @torch.no_grad()
    def classify(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the model's own predictions in full precision (-1 for NaN), and the logits."""

        def run(batch: Tensor) -> list[Tensor]:
            padded = self.batching.padded(at_least_two(batch), self.batch_size).contiguous()
            return [values[: len(batch)] for values in self._run(padded)]

        predictions, all_logits = [], []
        for batch in images.split(1 if self._judges_singly else self.batch_size):
            if self._is_random:
                deviation = self.margin_noise * math.sqrt(SEARCH_DRAWS) / NOISE_DEVIATIONS
                scores = logits = mean_logits(lambda part: run(part)[1], batch, deviation)
            else:
                scores, logits = run(batch)
            top, classes = scores.max(1)
            predictions.append(classes.masked_fill(top.isnan(), -1))
            all_logits.append(logits)
        return torch.cat(predictions), torch.cat(all_logits)

    def _run(self, images: Tensor, module: nn.Module | None = None) -> tuple[Tensor, Tensor]:
        """Run one pass, and return the scores that decide the prediction and logits to attack."""
        output, inner = self._call(images, self._reader.source is not None, module)
        logits = self._reader.logits(output, inner, len(images)).to(images.dtype)
        scaled = logits if self.scale == 1 else logits * self.scale
        return self._reader.scores(output, len(images)), scaled

    def _call(
        self, images: Tensor, watch: bool, module: nn.Module | None = None
    ) -> tuple[Tensor, Inner]:
        self._count(len(images))
        watched = RepairingMode(self._repair if images.requires_grad else Repair.NONE, images)
        # A model may change its input in place, so it gets a copy.
        given = (images.detach() if watched.repair == Repair.DETACHED else images).clone()
        unfused = optimized_execution(False)  # fused TorchScript would hide its graph
        with watched if watch or watched.repair >= Repair.DEEP else nullcontext(), unfused:
            return call_model(self.model if module is None else module, given), watched.seen

    def _count(self, passes: int) -> None:
        self.passes += passes

    def _watch_gradient(self, gradient: Tensor) -> Tensor:
        """Zero any NaN that the first checks missed, and repair all later passes."""
        if math.isfinite(gradient.sum()):
            return gradient
        if self._repair < Repair.DEEP:
            self._repair = Repair.DEEP
            self.findings.append(findings.gradient_repaired("NaN"))
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    def _examine_outputs(self, probe: Tensor) -> None:
        try:
            output, inner = self._call(probe.detach().requires_grad_(), watch=True)
        except (RuntimeError, TypeError):  # it cannot take an input that asks for a gradient
            with torch.no_grad():
                output, inner = self._call(probe, watch=True)
        if output.reshape(len(probe), -1).isnan().any(1).all():
            raise InputError("The model's output is NaN on clean images. Check its weights.")
        self._reader = LogitReader.of(output, inner, len(probe))
        if self._reader.squashed_by:
            self.findings.append(findings.squashed_output(self._reader.squashed_by))

    def _examine_gradient(self, probe: Tensor) -> None:
        """Choose the mildest repair that leaves the fewest images without a gradient."""
        self._repair = Repair.ROUNDING
        dead, fault, rounded = self._try_gradient(probe)
        if rounded:
            self.findings.append(findings.ROUNDING)
        best = (dead, Repair.ROUNDING if rounded else Repair.NONE, self._reader)
        if dead:
            with torch.no_grad():  # logits that are clamped at the end have no gradient either
                self._reader = self._reader.with_source(*self._call(probe, True), len(probe))
        for repair in Repair.ROUNDING, Repair.DEEP, Repair.DETACHED:
            self._repair = repair
            if best[0] and (still_dead := self._try_gradient(probe)[0]) < best[0]:
                best = (still_dead, repair, self._reader)
        still_dead, self._repair, self._reader = best
        self.lacks_gradient = still_dead == len(probe)
        if self.lacks_gradient:
            graphs = (layer for layer in self.model.modules() if isinstance(layer, OnnxModel))
            cause = next((f"absent, as {each.obstacle}" for each in graphs if each.obstacle), fault)
            self.findings.append(findings.no_gradient(cause))
        elif still_dead < dead:
            self.findings.append(findings.gradient_repaired(fault))

    def _try_gradient(self, probe: Tensor) -> tuple[int, str, bool]:
        """Return how many images get no gradient, the kind of fault, and if the model rounds."""
        images = probe.detach().requires_grad_()
        try:
            logits = self._run(images)[1]
            rounded = repair_backward(logits, self._repair)
            (gradient,) = torch.autograd.grad(losses.margin(logits, logits.argmax(1)).sum(), images)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return len(probe), "absent", False
        self._count(len(probe))
        finite, moving = gradient.isfinite().flatten(1).all(1), gradient.flatten(1).any(1)
        return int((~finite | ~moving).sum()), "zero" if finite.all() else "NaN", rounded

    @torch.no_grad()
    def _examine_logits(self, probe: Tensor) -> None:
        logits, again, apart = (
            self._run(x)[1].nan_to_num(0, 0, 0) for x in (probe, probe, probe[:2])
        )
        size, spread = float(logits.abs().max()), float((logits.amax(1) - logits.amin(1)).median())
        if spread and not USUAL_SPREAD[0] < spread < USUAL_SPREAD[1]:
            self.scale = 10 / spread
            self.findings.append(findings.scaled_logits(spread))
        if (logits - again).abs().max() > 1e-5 * size:
            # The gap between two passes varies as much as a margin does within one.
            deviation = float((logits - again).square().mean().sqrt()) * self.scale
            self.margin_noise = NOISE_DEVIATIONS * deviation / math.sqrt(SEARCH_DRAWS)
            self._is_random = True
            self.findings.append(findings.random_model(STAGES[-1]))
        elif isinstance(self.model, Dequantised) and not torch.equal(logits[:2], apart):
            # Dynamic quantisation fits its steps to the batch, so only a lone image has one answer.
            self.margin_noise = float((logits[:2] - apart).abs().max()) * self.scale
            self._judges_singly = True
        elif (logits[:2] - apart).abs().max() > 1e-2 * size:
            self.findings.append(findings.BATCH_DEPENDENT)

    def _choose_variants(self, probe: Tensor, threat: Threat) -> None:
        """Find the quickest forms of the model that attacks can rely on."""
        pair = probe[:2]
        if self.batching.float32_in_channels_last:
            self._variant = self._variant.in_channels_last(pair)
            self._count(2 * len(pair))
        if self._variant.has_batch_norm and not self._is_random:
            self._variant = self._variant.folded(pair)
            self._count(FOLDING_PASSES * len(pair))
        usual = not self._is_random and self._reader == LogitReader()
        if not (usual and probe.dtype == torch.float32 and has_bfloat16(self.device)):
            return
        reduced = replace(self._variant, runtime=Runtime(self.device, bfloat16=True))
        if self.batching.gains_from_bfloat16(self, probe) and reduced.runtime.can_run(
            reduced.module, pair
        ):
            self._count(4 * len(pair))
            model = partial(self._logits_for_attack, reduced.in_channels_last(pair))
            self.in_bfloat16 = model if tolerates_bfloat16(self, model, probe, threat) else None


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)
