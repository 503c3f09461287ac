"""Turn weights in training into what a user gets: a calibrated model with its provenance."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from torch import Tensor, nn

from unshaken.data import as_floats
from unshaken.findings import Finding
from unshaken.models import Provenance, calibration, parameter_type
from unshaken.models.layers import network_of
from unshaken.models.matching import published_names
from unshaken.models.metadata import WeightsMetadata
from unshaken.models.signature import signature
from unshaken.runtime import Runtime, duplicate, load_state
from unshaken.training.plan import Plan

Weights = Mapping[str, Tensor]
WeightsFile = tuple[dict[str, Tensor], dict[str, str]]
"""Its tensors and its metadata."""


class Delivery:
    """Makes the model of `Run` and `Epoch`, and the weights files of a run folder."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def model(self, weights: Weights, temperature: float, found: Iterable[Finding]) -> nn.Module:
        model = self.plan.info.preprocessing.attach(self._calibrated(weights, temperature))
        return self.plan.provenance.with_findings(found).attach(model)

    def file(self, weights: Weights, temperature: float) -> WeightsFile:
        scaled, left = self._scaled(weights, temperature)
        outputs = self._origin.but(temperature=left)
        if self.plan.has_own_network:
            model = self._calibrated(weights, temperature)
            outputs = outputs.but(signature=signature(model, self.plan.info.image_shape))
        return dict(scaled), outputs.as_text()

    def _calibrated(self, weights: Weights, temperature: float) -> nn.Module:
        scaled, left = self._scaled(weights, temperature)
        model = self._plain_copy()
        load_state(model, scaled)
        return calibration.set_temperature(model, left)

    def _scaled(self, weights: Weights, temperature: float) -> tuple[Weights, float]:
        """The weights with the temperature in their head, and what is left to divide by."""
        if temperature != 1 and self._head:
            return calibration.with_head_divided(weights, self._head, temperature), 1.0
        return weights, temperature if temperature != 1 and self._takes_hook else 1.0

    @cached_property
    def _origin(self) -> WeightsMetadata:
        """What a weights file must still know once it is copied out of its run."""
        provenance = self.plan.provenance
        known = provenance if provenance.fits_in_a_header else Provenance()
        return WeightsMetadata(
            provenance=known,
            activation=self.plan.config.activation,
            output=self.plan.config.output,
            published_names=published_names(network_of(self.plan.model)),
        )

    @cached_property
    def _head(self) -> list[str]:
        return calibration.head_tensors(self._plain_copy(), self._example())

    @cached_property
    def _takes_hook(self) -> bool:
        return calibration.takes_hook(self._plain_copy(), self._example())

    def _example(self) -> Tensor:
        images = as_floats(self.plan.training.read(slice(2)), parameter_type(self.plan.model))
        return images.to(self.plan.runtime.device).contiguous()

    def _plain_copy(self) -> nn.Module:
        """A copy in the plain layout, as `load` gives it. Channels-last rounds differently."""
        return Runtime(self.plan.runtime.device).arrange(duplicate(self.plan.model).eval())
