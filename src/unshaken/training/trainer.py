"""One training step of any method. `train` drives this, and so can your own loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from unshaken.data.arrays import read_pixels
from unshaken.distributed import SINGLE_PROCESS, Shard, World
from unshaken.errors import DivergedError, InputError
from unshaken.methods import presets
from unshaken.methods.clock import Clock
from unshaken.methods.diagnostics import Diagnostics
from unshaken.methods.hooks import Context, History, State
from unshaken.methods.method import Method
from unshaken.methods.parts.optimisers import load_moments, moments, set_rates
from unshaken.methods.step import VIEWS, Step
from unshaken.runtime import Network, Runtime, load_state
from unshaken.runtime.features import find_layer
from unshaken.runtime.isolation import seed_for
from unshaken.threats import Threat
from unshaken.training.teacher import Fitted

# Reading the loss makes the host wait for the device, so look for divergence only this often.
STEPS_BETWEEN_CHECKS = 100


class Trainer:
    """Trains `model`, and any parts of your own, in place, one batch at a time.

    `batches` is the number of steps in an epoch. `images`, the size of the training set, is needed
    only by methods that keep a table per image. `teacher` is a robust model with the same classes.
    """

    def __init__(
        self,
        model: nn.Module,
        method: str | Method = "fast",
        *,
        eps: float | str | None = None,
        norm: str = "linf",
        threats: Sequence[str] = (),
        batches: int,
        epochs: int | None = None,
        images: int = 0,
        teacher: nn.Module | Network | None = None,
        runtime: Runtime | None = None,
        world: World = SINGLE_PROCESS,
        clock: Clock | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.method = method = presets.method(method, **({"epochs": epochs} if epochs else {}))
        given = [*map(Threat.from_text, threats)] or [Threat.parse(eps, norm)]
        self.threat, *others = (Threat(each.eps * method.overshoot, each.norm) for each in given)
        _check_setup(model, method, batches)
        self.world, self.clock = world, clock or Clock(method.epochs, batches)
        self.network = Network(model, runtime or Runtime(next(model.parameters()).device))
        method.check_teacher(teacher)
        if isinstance(teacher, nn.Module):
            teacher = Network(Fitted(teacher).eval(), Runtime(self.network.runtime.device))
        self.context = Context(
            method, self.threat, self.network, self.clock, world, images, say, teacher, others
        )
        built = {place: part.build(self.context) for place, part in method.parts().items()}
        self.hooks = {place: hook for place, hook in built.items() if hook is not None}
        owned = {*model.parameters()}
        extra = [p for hook in self.hooks.values() for p in hook.parameters() if p not in owned]
        self.part_parameters: list[Tensor] = [*dict.fromkeys(extra)]
        """Those of your own parts. An optimiser of your own must train them too."""
        self.optimiser = method.optimiser.build(self.network, self.part_parameters, method.lr)
        self.context.optimiser = self.optimiser
        self.diagnostics = Diagnostics()
        self._lr, self._epoch_has_begun = method.lr, False

    @property
    def model(self) -> nn.Module:
        """The method's result, in eval mode: the averaged weights if it keeps them."""
        return self.context.delivered.module.eval()

    @property
    def history(self) -> History:
        """The diagnostics of each finished epoch."""
        return self.context.history

    def step(
        self,
        images: Tensor,
        labels: Tensor,
        index: Tensor | None = None,
        share: Shard | None = None,
    ) -> Tensor:
        """Train on a batch with the method's own optimiser and schedule. Returns the loss.

        `labels` are class numbers, or a row of probabilities for each image.
        """
        share = share or SINGLE_PROCESS.shard_of(len(labels))
        step = self.update(images, labels, index, share, self._begin(images, labels, index, share))
        self._lr = self._scheduled_lr()
        self._finish(step, has_images=share.count > 0)
        return step.loss.clone()

    @contextmanager
    def loss(self, images: Tensor, labels: Tensor, index: Tensor | None = None) -> Iterator[Tensor]:
        """The method's loss, for your own optimiser. Call `backward` and step inside the block."""
        batch = images, labels, index, SINGLE_PROCESS.shard_of(len(labels))
        with self._with_loss(step := self._new_step(*batch, self._begin(*batch))):
            yield step.loss
        self._finish(step)

    def state_dict(self) -> State:
        """Everything needed to go on from this step, the model's weights included."""
        return {
            "clock": self.clock.state_dict(),
            "history": self.history,
            "diagnostics": self.world.all_gather(self.diagnostics.state_dict()),
            "model": self.network.module.state_dict(),
            "optimiser": {str(k): v for k, v in self.optimiser.state_dict()["state"].items()},
            "parts": {place: hook.state_dict() for place, hook in self.hooks.items()},
        }

    def load_state_dict(self, state: State) -> None:
        """Go on from a `state_dict` of the same method and network."""
        device = self.network.runtime.device
        self.clock.load_state_dict(state["clock"])
        self.history[:] = state["history"]
        # The number of processes may have changed.
        self.diagnostics.restore(state["diagnostics"][self.world.rank :: self.world.size], device)
        load_state(self.network.module, state["model"])
        for place, saved in state["parts"].items():
            self.hooks[place].load_state_dict(saved)
        load_moments(self.optimiser, state["optimiser"], device)
        self._epoch_has_begun = self.clock.batch > 0

    def begin_epoch(self) -> None:
        """The epoch's first step does this, unless a loop has done it to set its batches up."""
        if not self._epoch_has_begun:
            self._epoch_has_begun = True
            for hook in self.hooks.values():
                hook.before_epoch(self.history)

    def update(
        self, images: Tensor, labels: Tensor, index: Tensor | None, share: Shard, notes: State
    ) -> Step:
        """The part of a step that a GPU graph can replay. It changes only what `tensors` lists."""
        with self._with_loss(step := self._new_step(images, labels, index, share, notes)):
            self.optimiser.zero_grad()
            step.loss.backward()
            if share.world.size > 1:
                share.average([*self._gradients(), *self.network.statistics])
            self._set_rates()
            self.optimiser.step()
        return step

    def tensors(self) -> list[Tensor]:
        modules = [network.module for network in (self.network, *self.context.averages)]
        weights = [t for module in modules for t in (*module.parameters(), *module.buffers())]
        of_hooks = [tensor for hook in self.hooks.values() for tensor in hook.tensors()]
        return [*weights, *moments(self.optimiser), *of_hooks]

    def _begin(self, images: Tensor, labels: Tensor, index: Tensor | None, share: Shard) -> State:
        """Call `before_step`, which is never replayed. Only its notes reach the real `Step`."""
        self.clock.check_running()
        if self.clock.step == 0:
            _check_batch(images)
        self.begin_epoch()
        step = self._new_step(images, labels, index, share, {})
        for hook in self.hooks.values():
            hook.before_step(step)
        return step.notes

    def _new_step(
        self, images: Tensor, labels: Tensor, index: Tensor | None, share: Shard, notes: State
    ) -> Step:
        clock, grown = self.clock, self.method.budget_share
        threat = full = self.threat
        if threats := self.context.union and [self.threat, *self.context.union]:
            # In strict turns, a part that acts on every other step would meet only one of them.
            threat = full = clock.branch(lambda: threats[seed_for(clock.step) % len(threats)])
        if clock.branch(lambda: grown(clock.progress) < 1):
            eps = clock.value(lambda: full.eps * grown(clock.progress))
            threat = Threat(cast(float, eps), threat.norm)  # under graph replay, eps is a tensor
        return Step(self.context, threat, {"clean": images}, labels, index, share, dict(notes))

    @contextmanager
    def _with_loss(self, step: Step) -> Iterator[None]:
        hooks = self.hooks.values()
        for hook in hooks:
            hook.before_attack(step)
        self._attack(step)
        for hook in hooks:
            hook.after_attack(step)
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook.around_loss(step))
            step.loss = step.total_loss()
            step.diagnostics.record_fit(step.loss, step.logits(self.context.views[0]), step.labels)
            yield
        step.release_graph()
        for hook in hooks:
            hook.after_update(step)

    def _attack(self, step: Step) -> None:
        if (attack := self.clock.branch(lambda: self.context.attack)) is None:
            return
        if self.clock.branch(lambda: self.clock.progress < self.method.clean_start):
            step.images |= dict.fromkeys(VIEWS, step.images["clean"])
            return
        adversarial = step.images["adversarial"] = attack(step)
        if step.boundary.has_watched:
            step.diagnostics.record("crossed_share", ~step.boundary.uncrossed)
            step.diagnostics.record("crossing_step", step.boundary.step)
        if step.boundary.keep:
            step.images["boundary"] = step.boundary.examples(adversarial)

    def _gradients(self) -> Iterator[Tensor]:
        """Zero for a weight that this process's images did not reach, as another's may have."""
        for weight in (each for group in self.optimiser.param_groups for each in group["params"]):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            yield weight.grad

    def _scheduled_lr(self) -> float:
        return max(self.method.lr * self.method.schedule.at(self.clock), self.context.least_lr)

    def _set_rates(self) -> None:
        usual = self.method.optimiser.usual_momentum()
        momentum = self.method.schedule.momentum(usual, self.clock) if usual else None
        set_rates(self.optimiser, self.clock.value(self._scheduled_lr), momentum)

    def _finish(self, step: Step, has_images: bool = True) -> None:
        for hook in self.hooks.values():
            hook.after_step(step)
        if has_images:
            self.diagnostics.include(step.diagnostics)
        clock, epoch = self.clock, self.clock.epoch + 1
        clock.tick()
        epoch_over = clock.batch == 0 or clock.finished
        if epoch_over or clock.step % STEPS_BETWEEN_CHECKS == 0:
            self._check_finite(epoch)
        if epoch_over:
            figures = {"epoch": epoch, "lr": self._lr} | self.diagnostics.close_epoch(self.world)
            for hook in self.hooks.values():
                hook.after_epoch(figures)
            self.history.append({name: _plain(value) for name, value in figures.items()})
            self._epoch_has_begun = False

    def _check_finite(self, epoch: int) -> None:
        module = self.network.module
        statistics = [value for name, value in module.named_buffers() if "running_" in name]
        sums = [tensor.detach().sum() for tensor in (*module.parameters(), *statistics)]
        broken = not torch.stack(sums).isfinite().all()
        if any(self.world.max(self.diagnostics.diverged(), broken)):
            raise DivergedError(
                f"Training diverged in epoch {epoch}: the loss or the weights became NaN or "
                f"infinite. Try a learning rate below {self.method.lr:g}."
            )


def _plain(figure: float) -> float:
    """A user's hook may report a tensor."""
    return figure if type(figure) is int else float(figure)


def _check_batch(images: Tensor) -> None:
    if not images.is_floating_point() or read_pixels(images).shape != images.shape:
        raise InputError("A Trainer takes floats in [0, 1], as count x channels x height x width.")


def _check_setup(model: nn.Module, method: Method, batches: int) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has nothing to train. Call requires_grad_() on some of it.")
    if batches < 1:
        raise InputError(f"batches is the number of steps in an epoch, so it cannot be {batches}.")
    for layer in method.layers:
        find_layer(model, layer)
