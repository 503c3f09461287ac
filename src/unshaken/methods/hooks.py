"""The protocol between the trainer and a method's parts, ours and users' alike.

A part is a frozen value. One that has state, or acts outside the attack and the loss, builds a
`Hook` for each run. The trainer calls every hook at each point of a step, and knows nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from unshaken.distributed import World
from unshaken.methods.clock import Clock
from unshaken.runtime import Network
from unshaken.settings import Settings
from unshaken.threats import Threat

if TYPE_CHECKING:
    from unshaken.methods.method import Method
    from unshaken.methods.step import Step

History = list[dict[str, float]]
State = dict[str, Any]
"""Nested dicts and lists of tensors and plain values, with strings as keys."""


@dataclass
class Context:
    """What the parts of one run share. A hook steers the run by setting the later fields."""

    method: "Method"
    threat: Threat
    """The training attack's norm and full budget."""
    network: Network
    clock: Clock
    world: World
    images: int
    """A table with this many rows has one for each `step.index`."""
    say: Callable[[str], None]
    teacher: Network | None = None
    union: Sequence[Threat] = ()
    """Any further threats. Each step then takes one of them all."""

    history: History = field(default_factory=list)
    """The figures of each finished epoch. Under `train`, they include validation."""
    optimiser: torch.optim.Optimizer = field(init=False)
    averages: list[Network] = field(default_factory=list)
    user_objects: list[Any] = field(default_factory=list)
    """The user's parts that have state."""
    least_lr: float = 0.0
    """A floor under the scheduled learning rate."""
    wide_augmentation: bool = False
    """The augmentation called `widening` now crops, where it only shifted before."""
    validates_live: bool = False
    """The live weights are validated too, beside the delivered ones."""

    def __post_init__(self) -> None:
        self.attack, self.selection = self.method.attack, self.method.selection
        self.delivered = self.network
        """The network whose weights are the run's result."""
        self.views, self.layers = self.method.views, self.method.layers


class Hook:
    """A part's state in one run. The methods are listed in the order of their calls.

    On a GPU, those from `before_attack` to `after_update` may be replayed from a graph. There, our
    own hooks read nothing from the device, and read what changes between steps through the clock.
    """

    def before_epoch(self, history: History) -> None: ...

    def before_step(self, step: "Step") -> None:
        """Tensors that this leaves in `step.notes` are there for the rest of the step."""

    def before_attack(self, step: "Step") -> None: ...

    def after_attack(self, step: "Step") -> None: ...

    def around_loss(self, step: "Step") -> AbstractContextManager[object]:
        """Surrounds the loss, its backward pass and the optimiser's step."""
        return nullcontext()

    def after_update(self, step: "Step") -> None: ...

    def after_step(self, step: "Step") -> None: ...

    def after_epoch(self, figures: dict[str, float]) -> None:
        """May add to the epoch's row of metrics.csv."""

    def parameters(self) -> list[nn.Parameter]:
        """These are trained beside the model's."""
        return []

    def tensors(self) -> list[Tensor]:
        """Those that a replayed step changes in place."""
        return []

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None: ...


class Part(Settings):
    """A piece of a method: a frozen value that a config file can spell out."""

    recordable: ClassVar[bool] = True
    """A step with this part may be replayed from a graph."""
    widens_augmentation: ClassVar[bool] = False
    """Its hook may set `wide_augmentation`."""

    def build(self, context: Context) -> Hook | None:
        return None

    def objections(self, method: "Method") -> Iterator[str]:
        """Why this part cannot work with the rest of the method."""
        return iter(())

    def passes(self, method: "Method") -> int:
        """The forward and backward passes per image that this part adds to a step."""
        return 0

    def needs_teacher(self) -> bool:
        return False

    def certified_by(self, eps: float) -> dict[str, Any]:
        """The options of `evaluate` that give the certificates which this part trains for."""
        return {}

    def feature_layers(self) -> tuple[str, ...]:
        """The layers whose output this part reads through `step.features`."""
        return ()

    def user_code(self) -> dict[str, Any]:
        """The user's function in this part, by its name. A config file holds only the name."""
        return {}
