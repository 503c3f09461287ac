"""One batch on its way through a method: what the parts read, and what they leave each other."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from unshaken.distributed import Shard
from unshaken.errors import InputError
from unshaken.methods.clock import Clock
from unshaken.methods.diagnostics import Diagnostics
from unshaken.runtime import Network
from unshaken.threat import Threat

View = Literal["adversarial", "boundary", "clean"]
VIEWS: tuple[View, ...] = ("adversarial", "boundary", "clean")  # in the order of their passes


@dataclass
class Step:
    """What a loss term receives."""

    network: Network
    threat: Threat
    clock: Clock
    diagnostics: Diagnostics
    labels: Tensor
    index: Tensor | None
    """Each image's position in the caller's training data, before any of it was held out."""
    share: Shard
    """Which rows of the batch this process has. Alone, it has them all."""
    images: dict[View, Tensor]
    """The clean batch and, once the attack has run, its adversarial and boundary versions."""
    targets: dict[View, Tensor] = field(default_factory=dict)
    """Temporal ensembling's probabilities, while it is active."""
    passes: dict[View, Tensor] = field(default_factory=dict)

    def logits(self, view: View) -> Tensor:
        """Train-mode logits with their gradient. Each view is run once, however many terms ask."""
        if view not in self.passes:
            if view not in self.images:
                raise InputError(
                    f"A loss term asks for {view!r} images, but this step has only "
                    f"{', '.join(self.images)}. Name the view in the term's `views`."
                )
            self.passes[view] = self.network.training(self.images[view])
        return self.passes[view]
