"""Temporal ensembling (Dong et al., 2022): stay near each image's own past predictions."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from unshaken.errors import InputError
from unshaken.methods.clock import Clock
from unshaken.methods.hooks import Context, Hook, State
from unshaken.methods.parts.schedules import Weight, has_begun, weight_at
from unshaken.methods.parts.terms import Term
from unshaken.methods.step import Step, View
from unshaken.settings import Proportion

if TYPE_CHECKING:
    from unshaken.methods.method import Method

TARGETS = "ensembling targets"  # in a step's notes, by view


class Ensembling(Term):
    """Temporal ensembling: the squared distance from each image's averaged past predictions.

    Boundary examples have a table of their own. The other views share the clean image's.
    """

    kind: Literal["ensembling"] = "ensembling"
    views: Annotated[tuple[View, ...], Field(min_length=1)] = ("adversarial",)
    """The images whose predictions are held near their past ones."""
    weight: Weight = 30.0
    """The weight per class. The paper's w is this times the number of classes."""
    start: Proportion = 0.45
    """The share of the run after which the term begins."""
    ramp: Annotated[Proportion, Field(gt=0)] = 0.3
    """The share of the run over which its weight rises."""
    decay: Annotated[Proportion, Field(lt=1)] = 0.9
    """The share of an image's past predictions that each epoch keeps."""
    reads_labels: ClassVar[bool] = False

    def reads(self, attacked: bool) -> tuple[View, ...]:
        return self.views

    def build(self, context: Context) -> Hook:
        return _Tables(self, context)

    def objections(self, method: "Method") -> Iterator[str]:
        if sum(type(term) is type(self) for term in method.loss) > 1:
            yield "two ensembling terms would share their tables. List all views in one term."
        if method.mixing:
            yield "ensembling remembers each image's predictions, and CutMix changes the images."

    def passes(self, method: "Method") -> int:
        return len({view == "boundary" for view in self.views})

    def __call__(self, step: Step) -> Tensor | float:
        return sum(self.penalty(step, view, step.logits(view)) for view in step.notes[TARGETS])

    def penalty(self, step: Step, view: View, logits: Tensor) -> Tensor | float:
        if (target := step.notes[TARGETS].get(view)) is None:
            return 0.0
        clock = step.clock
        weight = weight_at(self.weight, clock) * clock.value(partial(self._rise, clock))
        return weight * (logits.softmax(1) - target).square().sum(1).mean()

    def _rise(self, clock: Clock) -> float:
        return math.exp(-5 * (1 - min(1.0, (clock.epoch_end - self.start) / self.ramp)) ** 2)


class _Tables(Hook):
    def __init__(self, term: Ensembling, context: Context) -> None:
        if context.images < 1:
            raise InputError(
                f"{context.method.name!r} keeps a table per image. Pass `images`, the size of the "
                "training set."
            )
        self.term, self.context = term, context
        self.tables: dict[str, Tensor] = {}

    def before_attack(self, step: Step) -> None:
        step.notes[TARGETS] = {}
        step.attack_penalties.append(partial(self.term.penalty, step, "adversarial"))
        self._remember(step, "clean")

    def after_attack(self, step: Step) -> None:
        self._remember(step, "boundary")

    def tensors(self) -> list[Tensor]:
        return [*self.tables.values()]

    def state_dict(self) -> State:
        return self.tables

    def load_state_dict(self, state: State) -> None:
        device = self.context.network.runtime.device
        self.tables = {name: table.to(device, copy=True) for name, table in state.items()}

    @torch.no_grad()
    def _remember(self, step: Step, source: View) -> None:
        """Blend the prediction on `source` into its table, and set the step's targets from it."""
        if step.index is None:
            raise InputError(
                f"{self.context.method.name!r} keeps a table per image. With each batch, pass "
                "`index`: the images' positions in the training set."
            )
        term, tables = self.term, self.tables
        served = [view for view in term.views if (view == "boundary") == (source == "boundary")]
        if not served or not has_begun(term.start, step.clock):
            return
        probabilities = step.network.evaluating(step.images[source]).softmax(1)
        if source not in tables:
            tables[source] = probabilities.new_zeros(self.context.images, probabilities.shape[1])
        blend = tables[source][step.index].lerp(probabilities, 1 - term.decay)
        # Any process may meet these images next, so each keeps the whole table.
        tables[source][step.share.gather(step.index)] = step.share.gather(blend)
        step.notes[TARGETS] |= dict.fromkeys(served, blend / blend.sum(1, keepdim=True))
