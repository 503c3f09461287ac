"""One training step of any method. `train` drives this, and so can your own loop."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.data.arrays import read_pixels
from unshaken.errors import DivergedError, InputError
from unshaken.runtime import ALONE, Network, Runtime, Share, Team
from unshaken.threat import Threat
from unshaken.training import presets
from unshaken.training.clock import Clock
from unshaken.training.crossing import Crossing
from unshaken.training.diagnostics import Diagnostics
from unshaken.training.method import Method
from unshaken.training.parts import Custom, Cyclic, TwoStep
from unshaken.training.parts.adversaries import Assault
from unshaken.training.parts.averaging import Average
from unshaken.training.parts.perturbation import perturbable
from unshaken.training.parts.watchdog import Watch
from unshaken.training.step import Step

# Reading the loss makes the host wait for the device, so look for divergence only this often.
STEPS_BETWEEN_CHECKS = 100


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
        team: Team = ALONE,
    ) -> None:
        self.method = method = presets.method(method, **({"epochs": epochs} if epochs else {}))
        threat = Threat.parse(eps, norm)
        self.threat = Threat(threat.eps * method.overshoot, threat.norm)
        _check(model, method, batches, images)
        self.images, self.team = images, team
        self.clock = Clock(method.epochs, batches)
        self.network = Network(model, runtime or Runtime(next(model.parameters()).device))
        self.optimiser = method.optimiser.build(self.network, method.lr)
        self.diagnostics = Diagnostics()
        self.history: list[dict[str, float]] = []
        """The diagnostics of each finished epoch."""
        self.tables: dict[str, Tensor] = {}
        self.averages: dict[str, Average] = {}
        if method.averaging:
            self.averages["delivered-average"] = Average(self.network, method.averaging.decay)
        if isinstance(method.attack, TwoStep) and method.attack.first_on == "own-average":
            self.averages["own-average"] = Average(self.network, method.attack.decay)
        self.watch = None
        if method.watchdog and method.attack:
            self.watch = Watch(method.watchdog, method.attack)
        self._weights = perturbable(model)
        self._views = method.views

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
        share: Share | None = None,
    ) -> Tensor:
        """Train on a batch with the method's own optimiser and schedule. Returns the loss."""
        self._follow_schedule()
        with self.loss(images, labels, index, share) as loss:
            self.optimiser.zero_grad()
            loss.backward()
            if share and share.team.size > 1:
                share.average([*self._gradients(), *self.network.statistics])
            self.optimiser.step()
        return loss.detach()

    @contextmanager
    def loss(
        self,
        images: Tensor,
        labels: Tensor,
        index: Tensor | None = None,
        share: Share | None = None,
    ) -> Iterator[Tensor]:
        """The method's loss, for your own optimiser. Call `backward` and step inside the block."""
        self.clock.check_running()
        if self.clock.step == 0:
            _check_batch(images)
        share = share or ALONE.share_of(len(labels))
        diagnostics = self.diagnostics if share.count else Diagnostics(self.diagnostics.previous)
        grown = min(1.0, self.clock.progress / self.method.warmup) if self.method.warmup else 1
        threat = Threat(self.threat.eps * grown, self.threat.norm)
        step = Step(
            self.network, threat, self.clock, diagnostics, labels, index, share, {"clean": images}
        )
        self._make_examples(step)
        perturbation = self.method.perturbation
        with (
            perturbation.applied(step, self._weights, self._sum) if perturbation else nullcontext()
        ):
            loss = self._sum(step)
            step.diagnostics.record("loss", loss, weight=len(labels))
            step.diagnostics.record_fit(step.logits(self._views[0]), labels)
            yield loss
        for average in self.averages.values():
            average.update(self.clock)
        self._advance()

    def _make_examples(self, step: Step) -> None:
        method, ensembling = self.method, self.method.ensembling
        if ensembling:
            if step.index is None:
                raise InputError(
                    f"{method.name!r} keeps a table per image. With each batch, pass `index`: "
                    "the images' positions in the training set."
                )
            ensembling.remember(step, "clean", self.tables, self.images)
        if method.attack is None:
            return
        crossing = Crossing(step.labels, method.boundary if "boundary" in self._views else None)
        average = self.averages.get(getattr(method.attack, "first_on", "live"))
        guide = average.network if average else None
        assault = Assault(
            step, crossing, ensembling, method.consistency_weight, method.schedule, guide
        )
        attack = self.watch.attack if self.watch else method.attack
        step.images["adversarial"] = attack(assault)
        warm = self.clock.progress >= method.warmup  # before that, there is nothing to lose yet
        if self.watch and warm and self.watch.due(step) and self.watch.audit(step):
            self.optimiser.state.clear()  # its momentum leads back into the collapse
        step.diagnostics.record("crossed_share", ~crossing.holding)
        step.diagnostics.record("crossing_step", crossing.step)
        if crossing.keep:
            step.images["boundary"] = crossing.examples(step.images["adversarial"])
            if ensembling:
                ensembling.remember(step, "boundary", self.tables, self.images)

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

    def _follow_schedule(self) -> None:
        schedule, momentum = self.method.schedule, getattr(self.method.optimiser, "momentum", None)
        for group in self.optimiser.param_groups:
            group["lr"] = self.method.lr * schedule.at(self.clock)
            if momentum and isinstance(schedule, Cyclic):
                dip = schedule.momentum_dip * schedule.height(self.clock)
                group["momentum"] = max(momentum - dip, 1e-6)  # at 0, SGD would drop its buffers

    def _advance(self) -> None:
        clock = self.clock
        epoch = clock.epoch + 1
        clock.tick()
        epoch_over = clock.batch == 0 or clock.finished
        due = epoch_over or clock.step % STEPS_BETWEEN_CHECKS == 0
        if due and any(
            self.team.highest(self.diagnostics.diverged(), not self._weights_are_finite())
        ):
            raise DivergedError(
                f"Training diverged in epoch {epoch}: the loss or the weights became NaN or "
                f"infinite. Try a learning rate below {self.method.lr:g}."
            )
        if epoch_over:
            figures = {"epoch": epoch, "lr": self.optimiser.param_groups[0]["lr"]}
            figures |= self.diagnostics.close_epoch(self.team)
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

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to go on from this step, the model's weights included."""
        return {
            "step": self.clock.step,
            "epochs": {"origin": self.clock.origin, "batches": self.clock.batches},
            "diagnostics": self.team.collect(self.diagnostics.state_dict()),
            "history": self.history,
            "model": self.network.module.state_dict(),
            "optimiser": {str(k): v for k, v in self.optimiser.state_dict()["state"].items()},
            "averages": {k: v.network.module.state_dict() for k, v in self.averages.items()},
            "tables": self.tables,
            "watch": self.watch.state_dict() if self.watch else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clock.step = state["step"]
        if "epochs" in state:  # format 1 was saved only between epochs, all of one length
            self.clock.origin = tuple(state["epochs"]["origin"])
            self.clock.batches = state["epochs"]["batches"]
            ours = state["diagnostics"][self.team.rank :: self.team.size]  # the team may be another
            self.diagnostics.restore(ours, self.network.runtime.device)
        self.history = list(state["history"])
        self.diagnostics.previous = self.history[-1] if self.history else {}
        self.network.module.load_state_dict(state["model"])
        for name, average in self.averages.items():
            average.network.module.load_state_dict(state["averages"][name])
        if self.watch:
            self.watch.load_state_dict(state["watch"])
        device = self.network.runtime.device
        self.tables = {name: table.to(device) for name, table in state["tables"].items()}
        moments = {int(position): entry for position, entry in state["optimiser"].items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        # Fused kernels walk raw memory, so each moment must have its weight's layout.
        for weight, entry in self.optimiser.state.items():
            for key, moment in entry.items():
                if moment.shape == weight.shape:
                    entry[key] = torch.empty_like(weight).copy_(moment)


def _check_batch(images: Tensor) -> None:
    if not images.is_floating_point() or read_pixels(images).shape != images.shape:
        raise InputError("A Trainer takes floats in [0, 1], as count x channels x height x width.")


def _check(model: nn.Module, method: Method, batches: int, images: int) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has nothing to train. Call requires_grad_() on some of it.")
    if batches < 1:
        raise InputError(f"batches is the number of steps in an epoch, so it cannot be {batches}.")
    if method.ensembling and images < 1:
        raise InputError(
            f"{method.name!r} keeps a table per image. Pass `images`, the size of the training set."
        )
    if method.perturbation and not perturbable(model):
        raise InputError(
            "Weight perturbation acts on trainable convolutions and linear layers, and the model "
            "has none. Choose a method without it."
        )
    for term in method.loss:
        if isinstance(term, Custom) and term.function is None:
            raise InputError(
                f"The loss term {term.name!r} is Python code, which a config file cannot hold. "
                "Pass the same method again from Python."
            )
