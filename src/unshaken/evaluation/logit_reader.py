"""Find the logits behind a model's output, which may be probabilities that have saturated."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unshaken.evaluation.repairs import SQUASHING
from unshaken.models.wrappers import ranks_alike
from unshaken.runtime import graph
from unshaken.runtime.hardware import as_logits

Inner = dict[str, list[Tensor]]


@dataclass(frozen=True)
class LogitReader:
    """Extracts the logits from a model's output, in a way that is chosen once on a few images."""

    squashed_by: str | None = None
    """"softmax", "log_softmax" or "sigmoid", if the output is not logits."""
    source: tuple[str, int] | None = None
    """The name of the PyTorch function at which the logits were seen, and the sign to give them."""

    @classmethod
    def of(cls, output: Tensor, inner: Inner, count: int) -> Self:
        values = output.detach().float().reshape(count, -1)
        tail = {graph.kind(node) for node in graph.nodes(output, until=graph.LAYERS)}
        squashed_by = None
        if values.shape[1] > 1 and _sums_to_one(values):
            squashed_by = "softmax"
        elif values.shape[1] > 1 and _sums_to_one(values.exp()):
            squashed_by = "log_softmax"
        elif values.min() >= 0 and values.max() <= 1:
            last = inner["sigmoid"][-1:] + inner["expit"][-1:]
            if "Sigmoid" in tail or any(each.numel() == values.numel() for each in last):
                squashed_by = "sigmoid"
        reader = cls(squashed_by)
        # Log-probabilities differ from the logits only by a constant, and never saturate.
        return reader.with_source(output, inner, count) if reader.saturates else reader

    @property
    def saturates(self) -> bool:
        return self.squashed_by in ("softmax", "sigmoid")

    def with_source(self, output: Tensor, inner: Inner, count: int) -> Self:
        """Return a reader of an intermediate tensor, if exactly one ranks the classes alike."""
        scores = self.scores(output, count).detach()
        for call in (*sorted(SQUASHING), "linear"):
            for sign in 1, -1:
                logits = _inner_logits(inner, (call, sign), scores)
                if logits is not None and ranks_alike(logits, scores):
                    return type(self)(self.squashed_by, (call, sign))
        return self

    def scores(self, output: Tensor, count: int) -> Tensor:
        """Return the per-class values whose argmax is the model's prediction."""
        if self.squashed_by == "sigmoid" and output.numel() == count:
            return torch.cat([1 - output.reshape(-1, 1), output.reshape(-1, 1)], 1)
        return as_logits(output, count)

    def logits(self, output: Tensor, inner: Inner, count: int) -> Tensor:
        scores = self.scores(output, count)
        if self.source and (logits := _inner_logits(inner, self.source, scores)) is not None:
            return logits
        if not self.saturates:
            return scores
        logs = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        if output.grad_fn is None or graph.kind(output.grad_fn) not in ("Softmax", "Sigmoid"):
            return logs
        # The logits' values are hidden, but their gradient is one step further back.
        graph.pass_straight_through(output.grad_fn)
        return logs.detach() + (scores - scores.detach())


def _inner_logits(inner: Inner, source: tuple[str, int], scores: Tensor) -> Tensor | None:
    (call, sign), (count, classes) = source, scores.shape
    sizes = (count * classes, count) if classes == 2 else (count * classes,)
    fitting = [each for each in inner[call] if each.numel() in sizes and len(each) == count]
    return sign * as_logits(fitting[0].reshape(count, -1), count) if len(fitting) == 1 else None


def _sums_to_one(values: Tensor) -> bool:
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-3).all())
