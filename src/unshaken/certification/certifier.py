"""Prove images robust: all of them by intervals, and those still open by linear bounds."""

import math
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn

from unshaken.certification.activations import Nonlinear, Relu
from unshaken.certification.bounds import Bounds, leads_of
from unshaken.certification.layers import Dense, Interval, Layer
from unshaken.certification.tracing import Tracer
from unshaken.errors import InputError
from unshaken.models.adapters import Program
from unshaken.runtime.hardware import at_least_two, call_model
from unshaken.threats import Threat

TRACED_IMAGES = 3
LEAST_MARGIN = 1e-5  # a final softmax can round a smaller lead into a tie
MOST_VALUES = 2**21  # held at once, over all layers
MOST_WORK = 4e9  # multiplications for one image's tighter intervals
SLOPE_STEPS, SLOPE_RATE = 20, 0.25


class Certifier:
    """Its methods return a lower bound on each image's margin. One above zero is a proof."""

    def __init__(self, model: nn.Module, example: Tensor, target: int | None = None) -> None:
        """With a `target`, only the lead over that class counts."""
        fixed = (layer.batch_sizes for layer in model.modules() if isinstance(layer, Program))
        least, most = next(fixed, (1, None))
        count, self._model = min(max(TRACED_IMAGES, least), most or TRACED_IMAGES + least), model
        images = torch.rand_like(example[:1].expand(count, -1, -1, -1).contiguous())
        tracer = Tracer(model, images)
        with torch.no_grad():
            with tracer.tracing():
                output = call_model(model, images.clone())
            self.graph, self._target = tracer.graph(output, torch.float64), target
        layers = self.graph.layers
        self._classes, self._values = layers[-1].shape[0], sum(math.prod(x.shape) for x in layers)
        self._work = dict(zip(layers, accumulate(map(_multiplications, layers)), strict=True))
        self.check(images)

    @torch.no_grad()
    def check(self, images: Tensor) -> None:
        """Refuse a model whose outputs on these images are not those of its traced layers."""
        images = at_least_two(images)
        output = call_model(self._model, images.clone()).reshape(len(images), -1)
        centre, radius = Bounds(self.graph, Threat(0.0), images.double()).intervals[
            self.graph.layers[-1]
        ]
        if squashed_by := self.graph.squashed_by:  # none of these more than doubles an error
            centre = centre.log_softmax(1) if squashed_by == "log_softmax" else centre.softmax(1)
            radius = 2 * radius.amax(1, keepdim=True)
        gaps = (centre[:, -output.shape[1] :] - output).abs() - radius[:, -output.shape[1] :]
        if (gaps > LEAST_MARGIN * (1 + output.abs())).any():
            raise InputError(
                "Cannot bound this model: it does not compute what its traced layers do. Remove "
                "whatever changes from call to call, or happens outside PyTorch's operators."
            )

    @torch.no_grad()
    def by_intervals(self, threat: Threat, images: Tensor, labels: Tensor) -> Tensor:
        size = max(1, MOST_VALUES // (self._values + self._classes**2))
        margins = [images.new_zeros(0).double()]
        for some, their_labels in zip(images.split(size), labels.split(size), strict=True):
            bounds = Bounds(self.graph, threat, some.double())
            lowest = [bounds.lowest_margins(leads) for leads in self._leads(their_labels)]
            margins.append(torch.cat(lowest, 1).amin(1))
        return _proven(torch.cat(margins))

    @torch.no_grad()
    def by_lines(self, threat: Threat, image: Tensor, label: Tensor) -> float:
        """Work on one image in stages, each on the classes that the last left open."""
        last, lowest = self.graph.layers[-1], math.inf
        bounds = Bounds(self.graph, threat, image[None].double(), tighten=self._tighten)
        for leads in self._leads(label[None]):
            found = _proven(bounds.lowest_margins(leads))[0]
            for rows in (found <= 0).nonzero().squeeze(1).split(self._sums_at_once):
                if len(rows):
                    found[rows] = found[rows].maximum(
                        _with_best_slopes(bounds, last, leads[:, rows])
                    )
            if (lowest := min(lowest, float(found.min()))) <= 0:
                break
        return lowest

    @property
    def _sums_at_once(self) -> int:
        return max(1, MOST_VALUES // self._values)

    def _leads(self, labels: Tensor) -> Iterator[Tensor]:
        others = torch.arange(1, self._classes, device=labels.device)
        rivals = (labels[:, None] + others) % self._classes
        if self._target is not None:
            rivals = torch.full_like(labels, self._target)[:, None]
        for some in rivals.split(max(1, MOST_VALUES // self._classes), 1):
            yield leads_of(labels, some, self._classes, torch.float64)

    def _tighten(self, bounds: Bounds, layer: Nonlinear) -> None:
        """Bound the loosest inputs of an activation by lines, as far as the work allows."""
        (source,), layers = layer.inputs, self.graph.layers
        depth = sum(isinstance(each, Dense) for each in layers[: layers.index(layer)])
        if depth < 2 and bounds.norm.order >= 2:
            return  # the first one's intervals are exact already
        given, share = bounds.intervals[source], sum(isinstance(x, Nonlinear) for x in layers)
        looseness = (given.radius * layer.is_loose(given)).flatten()
        count = min(int((looseness > 0).sum()), int(MOST_WORK / share / 2 / self._work[source]))
        lower, upper = given.lower.flatten(), given.upper.flatten()
        for units in looseness.topk(count).indices.split(self._sums_at_once) if count else ():
            picked = nn.functional.one_hot(units, len(lower)).double().view(1, -1, *source.shape)
            low, high = bounds.lowest(source, torch.cat([picked, -picked], 1))[0].chunk(2)
            lower[units], upper[units] = lower[units].maximum(low), upper[units].minimum(-high)
        bounds.intervals[source] = Interval.between(
            *(x.view_as(given.centre) for x in (lower, upper))
        )


def _with_best_slopes(bounds: Bounds, last: Layer, leads: Tensor) -> Tensor:
    """Climb each sum's bound by the slopes of the ReLUs that may be on or off."""
    relus = [layer for layer in bounds.graph.layers if isinstance(layer, Relu)]
    usual = {layer: bounds.lines(layer).lower_slope[:, None] for layer in relus}
    loose = {layer: layer.is_loose(bounds.intervals[layer.inputs[0]])[:, None] for layer in relus}
    free = {layer: slope.repeat_interleave(leads.shape[1], 1) for layer, slope in usual.items()}
    best = torch.full_like(leads[0, :, 0], -math.inf)
    for step in range(SLOPE_STEPS):
        with torch.enable_grad():
            slopes: dict[Layer, Tensor] = {
                x: free[x].requires_grad_().where(loose[x], usual[x]) for x in relus
            }
            found = bounds.lowest(last, leads, slopes=slopes)[0]
            best = best.maximum(_proven(found.detach()))
            if (best > 0).all() or not relus:
                break
            rises = torch.autograd.grad(found.sum(), [*free.values()], materialize_grads=True)
        size = SLOPE_RATE * (1 - step / SLOPE_STEPS)
        free = {
            x: (free[x] + size * up.sign()).clamp(0, 1) for x, up in zip(relus, rises, strict=True)
        }
    return best


def _proven(margins: Tensor) -> Tensor:
    return (margins - LEAST_MARGIN).nan_to_num(-math.inf, -math.inf)


def _multiplications(layer: Layer) -> int:
    return math.prod(layer.shape) * (layer.roundings if isinstance(layer, Dense) else 4)
