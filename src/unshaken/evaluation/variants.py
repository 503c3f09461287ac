"""Quicker forms of a model for attacks to run on: folded, channels-last and in bfloat16."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from unshaken import losses
from unshaken.acceleration.folding import Folded, foldable
from unshaken.acceleration.snapshot import gap
from unshaken.runtime import Runtime, graph
from unshaken.runtime.hardware import allows_channels_last
from unshaken.threats import Threat

FOLDING_PASSES = 5  # to find the layers, and to check the result
SAME = 1e-4  # the relative error of logits that still count as the model's own
# In bfloat16, a margin may be off by this share of what one step gains, and a step lose as much.
BFLOAT16_TOLERANCE = 0.05


@dataclass(frozen=True)
class Variant:
    """A module that computes what the model does, and the way to run it."""

    module: nn.Module
    runtime: Runtime

    @property
    def has_batch_norm(self) -> bool:
        return any(type(layer) is nn.BatchNorm2d for layer in self.module.modules())

    def in_channels_last(self, probe: Tensor) -> Self:
        faster = replace(self.runtime, channels_last=True)
        works = allows_channels_last(probe.device) and faster.can_run(self.module, probe)
        return replace(self, runtime=faster) if works else self

    def folded(self, probe: Tensor) -> Self:
        """Fold BatchNorm into a copy. The layout of the user's own weights is never changed."""
        with suppress(Exception), torch.no_grad():  # copying runs the code of any attribute
            (copy := Folded(self.module, foldable(self.module, probe))).refresh()
            exact = Runtime(probe.device)
            logits = [[exact.forward(module, probe)] for module in (copy.module, self.module)]
            if gap(*logits) < SAME:
                return replace(self, module=self.runtime.arrange(copy.module))
        return self


def tolerates_bfloat16(
    exact: Callable[[Tensor], Tensor],
    reduced: Callable[[Tensor], Tensor],
    probe: Tensor,
    threat: Threat,
) -> bool:
    """Compare margins and gradients with what the budget can do, since a small one drowns."""
    points = threat.around(probe).corner().requires_grad_()
    logits = exact(points)
    if any(graph.kind(node) in graph.SATURATING for node in graph.nodes(logits)):
        return False
    runner_up = losses.without(logits, labels := logits.argmax(1)).argmax(1)
    margins = [
        losses.pick(z, labels) - losses.pick(z, runner_up) for z in (logits, reduced(points))
    ]
    gradients = [torch.autograd.grad(margin.sum(), points)[0] for margin in margins]
    full, rough = (threat.eps * (gradients[0] * threat.direction(g)).sum() for g in gradients)
    error = (margins[0] - margins[1]).abs().sum()
    return bool(torch.maximum(error, full - rough) < BFLOAT16_TOLERANCE * full)
