"""One training step of any method. `train` drives this, and so can your own loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from unshaken.distributed import SINGLE_PROCESS, Shard, World
from unshaken.errors import DivergedError
from unshaken.methods import presets
from unshaken.methods.clock import Clock
from unshaken.methods.diagnostics import Diagnostics
from unshaken.methods.method import Method
from unshaken.methods.parts import Cyclic, TwoStep, watchdog
from unshaken.methods.parts.averaging import Average, Averaging
from unshaken.methods.parts.guard import History, Onset
from unshaken.methods.parts.optimisers import set_rates
from unshaken.methods.parts.perturbation import perturbable
from unshaken.methods.step import Step
from unshaken.runtime import Network, Runtime
from unshaken.threat import Threat
from unshaken.training.attacker import Attacker
from unshaken.training.checks import check_batch, check_setup

# Reading the loss makes the host wait for the device, so look for divergence only this often.
STEPS_BETWEEN_CHECKS = 100


class Descent(NamedTuple):
    """What a step leaves on the device."""

    loss: Tensor
    figures: Diagnostics
    shortfall: Tensor | None
    """Of the attack, if the watchdog has audited it."""


class Trainer:
    """Trains `model` in place, one batch at a time.

    `batches` is the number of steps in an epoch. `images`, the size of the training set, is needed
    only by methods that keep a table per image.
    """

    def __init__(
        self,
        model: nn.Module,
        method: str | Method = "fast",
        *,
        eps: float | str,
        norm: str = "linf",
        batches: int,
        epochs: int | None = None,
        images: int = 0,
        runtime: Runtime | None = None,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.method = method = presets.method(method, **({"epochs": epochs} if epochs else {}))
        threat = Threat.parse(eps, norm)
        self.threat = Threat(threat.eps * method.overshoot, threat.norm)
        check_setup(model, method, batches, images)
        self.world = world
        self.clock = Clock(method.epochs, batches)
        self.network = Network(model, runtime or Runtime(next(model.parameters()).device))
        self.optimiser = method.optimiser.build(self.network, method.lr)
        self.diagnostics = Diagnostics()
        self.history: list[dict[str, float]] = []
        """The diagnostics of each finished epoch."""
        self.averages: dict[str, Average] = {}
        if method.averaging:
            self.averages["delivered-average"] = Average(self.network, method.averaging.decay)
        if isinstance(method.attack, TwoStep) and method.attack.first_on == "own-average":
            self.averages["own-average"] = Average(self.network, method.attack.decay)
        self.overfitting: Onset | None = None
        guide = self.averages.get(getattr(method.attack, "first_on", "live"))
        self.attacker = Attacker(method, self.network, guide.network if guide else None, images)
        self.tables, self.watch = self.attacker.tables, self.attacker.watch
        self._weights = perturbable(model)
        self._views = method.views
        self._lr = method.lr
        self.accelerator: Callable[..., Descent] | None = None
        """Runs in place of `descend`."""

    @property
    def delivered(self) -> Network:
        average = self.averages.get("delivered-average")
        return average.network if average else self.network

    @property
    def model(self) -> nn.Module:
        """The method's result, in eval mode: the averaged weights if it keeps them."""
        return self.delivered.module.eval()

    def step(
        self,
        images: Tensor,
        labels: Tensor,
        index: Tensor | None = None,
        share: Shard | None = None,
    ) -> Tensor:
        """Train on a batch with the method's own optimiser and schedule. Returns the loss."""
        self._check_ready(images)
        share = share or SINGLE_PROCESS.shard_of(len(labels))
        glance = self.glance(images, labels, share)
        descent = (self.accelerator or self.descend)(images, labels, index, share, glance)
        self._lr = self._scheduled_lr()
        self._advance(descent, counts=share.count > 0)
        return descent.loss.clone()

    @contextmanager
    def loss(self, images: Tensor, labels: Tensor, index: Tensor | None = None) -> Iterator[Tensor]:
        """The method's loss, for your own optimiser. Call `backward` and step inside the block."""
        self._check_ready(images)
        share = SINGLE_PROCESS.shard_of(len(labels))
        step = self._new_step(images, labels, index, share)
        with self._objective(step, self.glance(images, labels, share), audits=True) as descent:
            yield descent.loss
        self._advance(descent)

    def guard_against_overfitting(self, history: History, since: int | None = None) -> None:
        """Between epochs, with the validated ones so far."""
        guard = None if self.overfitting else self.method.guard
        if guard and (onset := guard.onset(history, len(history) if since is None else since)):
            self.overfitting = onset
            if not self.method.averaging:
                average = Average(self.network, Averaging().decay, onset.epochs_done)
                self.averages["delivered-average"] = average

    def glance(self, images: Tensor, labels: Tensor, share: Shard) -> Tensor | None:
        """What the host must see of a batch before it knows which work the step does."""
        usual_loss = self.history[-1].get("clean_loss") if self.history else None
        return self.attacker.glance(images, labels, share, self.clock, usual_loss)

    def descend(
        self,
        images: Tensor,
        labels: Tensor,
        index: Tensor | None,
        share: Shard,
        glance: Tensor | None = None,
        *,
        audits: bool = True,
    ) -> Descent:
        """A step's work on the device. It changes `tensors` alone, and the host reads nothing."""
        step = self._new_step(images, labels, index, share)
        with self._objective(step, glance, audits) as descent:
            self.optimiser.zero_grad()
            descent.loss.backward()
            if share.world.size > 1:
                share.average([*self._gradients(), *self.network.statistics])
            self._follow_schedule()
            self.optimiser.step()
        return descent._replace(loss=descent.loss.detach())

    def tensors(self) -> list[Tensor]:
        modules = [self.network.module, *(each.network.module for each in self.averages.values())]
        weights = [t for module in modules for t in (*module.parameters(), *module.buffers())]
        return [*weights, *self._moments(), *self.tables.values()]

    def _moments(self) -> list[Tensor]:
        return [moment for state in self.optimiser.state.values() for moment in state.values()]

    def _check_ready(self, images: Tensor) -> None:
        self.clock.check_running()
        if self.clock.step == 0:
            check_batch(images)

    def _new_step(self, images: Tensor, labels: Tensor, index: Tensor | None, share: Shard) -> Step:
        clock, threat = self.clock, self.threat
        if clock.branch(lambda: clock.progress < self.method.warmup):
            eps = clock.value(lambda: self.threat.eps * (clock.progress / self.method.warmup))
            threat = Threat(cast(float, eps), threat.norm)  # a step's arithmetic takes either
        figures = Diagnostics()
        return Step(self.network, threat, clock, figures, labels, index, share, {"clean": images})

    @contextmanager
    def _objective(self, step: Step, glance: Tensor | None, audits: bool) -> Iterator[Descent]:
        self.attacker.make_examples(step, glance)
        audited = audits and self.clock.branch(self._audit_is_due)
        shortfall = watchdog.audit(step) if audited else None
        perturbation = self.method.perturbation
        with (
            perturbation.applied(step, self._weights, self._sum) if perturbation else nullcontext()
        ):
            loss = self._sum(step)
            step.diagnostics.record_fit(loss, step.logits(self._views[0]), step.labels)
            yield Descent(loss, step.diagnostics, shortfall)
        for average in self.clock.branch(lambda: [*self.averages.values()]):
            average.update(self.clock)

    def _audit_is_due(self) -> bool:
        """Never during the warm-up, when there is no robustness to lose yet."""
        warm = self.clock.progress >= self.method.warmup
        return self.watch is not None and warm and self.watch.due(self.clock)

    def _sum(self, step: Step) -> Tensor:
        for view in self._views:  # the order shows in BatchNorm's running statistics
            step.logits(view)
        return torch.as_tensor(sum(term(step) for term in self.method.loss))

    def _gradients(self) -> Iterator[Tensor]:
        """Zero for a weight that this process's images did not reach, as another's may have."""
        for weight in self.network.module.parameters():
            if weight.requires_grad:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                yield weight.grad

    def _scheduled_lr(self) -> float:
        scheduled = self.method.lr * self.method.schedule.at(self.clock)
        return max(scheduled, self.overfitting.lr if self.overfitting else 0)

    def _follow_schedule(self) -> None:
        clock, schedule, momentum = self.clock, self.method.schedule, None
        if (usual := getattr(self.method.optimiser, "momentum", 0)) and isinstance(
            schedule, Cyclic
        ):
            dip = schedule.momentum_dip  # and never to 0, where SGD would drop its buffers
            momentum = clock.value(lambda: max(usual - dip * schedule.height(clock), 1e-6))
        set_rates(self.optimiser, clock.value(self._scheduled_lr), momentum)

    def _advance(self, descent: Descent, counts: bool = True) -> None:
        if counts:
            self.diagnostics.include(descent.figures)
        watch, shortfall = self.watch, descent.shortfall
        if watch and shortfall is not None and watch.judge(shortfall.item(), self.network.module):
            for moment in self._moments():  # they lead back into the collapse
                moment.zero_()
        clock = self.clock
        epoch = clock.epoch + 1
        clock.tick()
        epoch_over = clock.batch == 0 or clock.finished
        due = epoch_over or clock.step % STEPS_BETWEEN_CHECKS == 0
        if due and any(self.world.max(self.diagnostics.diverged(), not self._weights_are_finite())):
            raise DivergedError(
                f"Training diverged in epoch {epoch}: the loss or the weights became NaN or "
                f"infinite. Try a learning rate below {self.method.lr:g}."
            )
        if epoch_over:
            figures = {"epoch": epoch, "lr": self._lr}
            figures |= self.diagnostics.close_epoch(self.world)
            if self.watch:
                figures |= {"attack_level": self.watch.level, "rollbacks": self.watch.rollbacks}
            if "two_step_share" in figures:
                before = self.history[-1]["net_epochs"] if self.history else 0
                figures["net_epochs"] = before + 1 + figures["two_step_share"]
            self.history.append(figures)

    def _weights_are_finite(self) -> bool:
        module = self.network.module
        statistics = [value for name, value in module.named_buffers() if "running_" in name]
        sums = [tensor.detach().sum() for tensor in (*module.parameters(), *statistics)]
        return bool(torch.stack(sums).isfinite().all())
