"""Bound a traced network over a region: by intervals going forward, and by lines going back.

Interval bounds are from Gowal et al. (2018). Linear bounds are from Wong and Kolter (2018) and
Zhang et al. (2018), with the choice of slopes of Xu et al. (2021).
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from unshaken.certification.activations import Lines, Nonlinear
from unshaken.certification.layers import Affine, Interval, Layer
from unshaken.certification.tracing import Graph
from unshaken.threats import Threat

# Twice the relative error of one operation in float32. The other half covers errors of errors,
# and those of the bounds' own arithmetic in float64.
ROUNDING = 2.0**-23
SMALLEST = 2.0**-100  # above the values that float32 loses to underflow

Tighten = Callable[["Bounds", Nonlinear], None]


class Bounds:
    """The interval of every layer's output, for each image of a batch.

    With `rounding`, they also hold for the network as float32 runs it, in any order of summation.
    `tighten` may narrow the input of each activation before it is used.
    """

    def __init__(
        self,
        graph: Graph,
        threat: Threat,
        images: Tensor,
        rounding: bool = True,
        tighten: Tighten | None = None,
    ) -> None:
        self.graph, self._images, self.norm = graph, images, threat.geometry
        self._rounding = rounding * ROUNDING
        # A projection in float32 can leave the budget by this much.
        pixels = images[0].numel()
        slack = self.norm.diameter(pixels) + threat.eps * min(pixels, 64)
        self._eps = threat.eps + self._rounding * slack
        first, *others = graph.layers
        box = (images - self._eps).clamp_min(0), (images + self._eps).clamp_max(1)
        self.intervals = {first: Interval.between(*box)}
        self._errors: dict[Layer, Tensor] = {}
        self._lines: dict[Layer, Lines] = {}
        # While each value follows one pixel: its interval without any attack, and its scale.
        self._apart = {first: (Interval(images, 0 * images), torch.ones_like(images[:1]))}
        if self.norm.order > 2:  # the box then says all that there is to say
            self._apart.clear()
        for layer in others:
            if tighten and isinstance(layer, Nonlinear):
                tighten(self, layer)
            self.intervals[layer] = self._forward(layer)

    def lowest_margins(self, leads: Tensor) -> Tensor:
        """Bound these sums of the logits by intervals, joined with the last dense layers."""
        return self.lowest(
            self.graph.layers[-1],
            leads,
            through=lambda layer: isinstance(layer, Affine) and len(layer.shape) < 2,
        )

    def lowest(
        self,
        layer: Layer,
        coefficients: Tensor,
        through: Callable[[Layer], bool] = lambda _: True,
        slopes: Mapping[Layer, Tensor] = {},
    ) -> Tensor:
        """Bound weighted sums of a layer's outputs from below, by images and sums.

        The sums are carried back `through` layers. `slopes` replace those of ReLUs' lower lines.
        """
        pending, total = {layer: coefficients}, coefficients.new_zeros(coefficients.shape[:2])
        for each in reversed(self.graph.layers):
            if (weights := pending.pop(each, None)) is None:
                continue
            if not each.inputs or not through(each):
                total = total + self._lowest_within(each, weights)
                continue
            if each in self._errors:
                total = total - _dot(weights.abs(), self._errors[each])
            offset, carried = self._backward(each, weights, slopes.get(each))
            total = total + offset
            for source, more in zip(each.inputs, carried, strict=True):
                pending[source] = pending[source] + more if source in pending else more
        return total

    def lines(self, layer: Nonlinear) -> Lines:
        if layer not in self._lines:
            self._lines[layer] = layer.lines(self.intervals[layer.inputs[0]])
        return self._lines[layer]

    def _forward(self, layer: Layer) -> Interval:
        given = [self.intervals[source] for source in layer.inputs]
        if isinstance(layer, Nonlinear):
            found = layer.interval(*given)
        else:
            assert isinstance(layer, Affine)
            found = _mapped(layer, *given)
        if self._rounding and layer.roundings:
            size = _size(layer, given, found)
            self._errors[layer] = layer.roundings * self._rounding * size + SMALLEST
        found = Interval(found.centre, found.radius + self._errors.get(layer, 0))
        return self._within_ball(layer, found) if layer.inputs[0] in self._apart else found

    def _within_ball(self, layer: Layer, found: Interval) -> Interval:
        """The first layer that mixes pixels moves by at most the length of its coefficients."""
        if not isinstance(layer, Affine) or len(layer.inputs) > 1:
            return found
        unmoved, scales = self._apart[layer.inputs[0]]
        centre, radius = _mapped(layer, unmoved)
        radius = radius + self._errors.get(layer, 0)
        if layer.keeps_pixels_apart:
            self._apart[layer] = Interval(centre, radius), layer.absolute(scales)
        elif (lengths := layer.lengths(scales)) is not None:
            ball = Interval(centre, radius + self._eps * lengths)
            return Interval.between(
                found.lower.maximum(ball.lower), found.upper.minimum(ball.upper)
            )
        return found

    def _backward(
        self, layer: Layer, weights: Tensor, slope: Tensor | None
    ) -> tuple[Tensor | float, list[Tensor]]:
        if isinstance(layer, Affine):
            offset = 0.0 if layer.bias is None else _dot(weights, layer.bias)
            carried = layer.transposed(weights.flatten(0, 1))
            return offset, [each.unflatten(0, weights.shape[:2]) for each in carried]
        assert isinstance(layer, Nonlinear)
        lines, positive, negative = self.lines(layer), weights.clamp_min(0), weights.clamp_max(0)
        lower = lines.lower_slope[:, None] if slope is None else slope
        moved = positive * lower + negative * lines.upper_slope[:, None]
        offset = _dot(positive, lines.lower_offset) + _dot(negative, lines.upper_offset)
        return offset, [layer.to_inputs(moved, self.intervals[layer.inputs[0]])]

    def _lowest_within(self, layer: Layer, weights: Tensor) -> Tensor:
        centre, radius = self.intervals[layer]
        lowest = _dot(weights, centre) - _dot(weights.abs(), radius)
        if layer.inputs or not self._apart:
            return lowest
        lengths = torch.linalg.vector_norm(weights.flatten(2), self.norm.dual_order, dim=2)
        return lowest.maximum(_dot(weights, self._images) - self._eps * lengths)


def leads_of(labels: Tensor, rivals: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """The coefficients of the true logit minus each rival's, by images, rivals and classes."""
    every = torch.arange(classes, device=labels.device)
    return (labels[:, None, None] == every).to(dtype) - (rivals[..., None] == every).to(dtype)


def _mapped(layer: Affine, *given: Interval) -> Interval:
    centre = layer.linear(*(each.centre for each in given))
    radius = layer.absolute(*(each.radius for each in given))
    return Interval(centre if layer.bias is None else centre + layer.bias, radius)


def _size(layer: Layer, given: list[Interval], found: Interval) -> Tensor:
    """What a layer's rounding errors are relative to."""
    if isinstance(layer, Affine):
        return layer.absolute(*(each.size for each in given)) + layer.bias_size
    return found.size + given[0].size + 1


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    """Weigh each image's values, or the same values for all, in each of its sums."""
    whole = values.expand(len(weights), *weights.shape[2:]).reshape(len(weights), -1, 1)
    return (weights.reshape(*weights.shape[:2], -1) @ whole).squeeze(2)
