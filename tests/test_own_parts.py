"""A user's part is trained, saved, named and used wherever one of ours is."""

import json
import random
import re
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from toys import patterns, same_weights, tiny_cnn, untimed

import unshaken
from unshaken import InputError, parts

PAGE = (Path(__file__).parent.parent / "docs/own-parts.md").read_text("utf-8")
*DEFINITIONS, USE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
IDEA = "\n\n".join(DEFINITIONS)
DATA = patterns(120)
QUICK = {"eps": 0.05, "epochs": 3, "batch_size": 20, "precision": "float32", "progress": False}


@pytest.fixture
def idea():
    Path("idea.py").write_text(IDEA)
    exec(IDEA, scope := {})
    return scope


def stop_at(monkeypatch, step):
    real = unshaken.Trainer.step

    def stopping(trainer, *batch):
        if trainer.clock.step == step:
            monkeypatch.setattr(unshaken.Trainer, "step", real)
            raise KeyboardInterrupt
        return real(trainer, *batch)

    monkeypatch.setattr(unshaken.Trainer, "step", stopping)


def test_the_pages_call_runs(idea):
    exec(USE, idea)
    assert idea["run"].history[0]["term_CentreLoss"] > 0


def test_centre_loss_and_its_first_update_follow_the_equation(idea):
    model, term, (images, labels) = tiny_cnn().double(), idea["CentreLoss"](10, 128), patterns(16)
    attack = lambda step: step.images["clean"]  # noqa: E731
    method = unshaken.method("at", attack=attack, loss=[term], optimiser={"weight_decay": 0})
    features = model[:-1](images.double()).detach()
    loss = unshaken.Trainer(model, method, eps=0.1, batches=1).step(images.double(), labels)
    assert_close(loss, 0.003 / 2 * features.square().sum() / 16)
    pull = torch.zeros(10, 128).double().index_add(0, labels, features) * 0.003 / 16
    assert_close(term.centres.detach(), method.lr * pull)


def test_atta_goes_on_from_each_images_last_perturbation(idea):
    images, labels = patterns(16)
    model, attack = nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), idea["Atta"]()
    trainer = unshaken.Trainer(
        model, unshaken.method("at", attack=attack, lr=1e-9), eps=0.02, batches=1, images=16
    )
    for reach in 0.01, 0.02, 0.02:  # half a budget at a time
        order = torch.randperm(16)
        trainer.step(images[order], labels[order], order)
        assert_close(attack.changes.abs().flatten(1).amax(1), torch.full((16,), reach))


def test_sgdr_is_pytorchs_cosine_with_restarts(idea):
    trainer = unshaken.Trainer(tiny_cnn(), idea["sgdr"](), eps=0.1, epochs=24, batches=1)
    optimiser = torch.optim.SGD([torch.zeros(1)], trainer.method.lr)
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimiser, 8)
    for _ in range(24):
        trainer.step(*patterns(4))
        assert trainer.history[-1]["lr"] == pytest.approx(reference.get_last_lr()[0])
        optimiser.step(), reference.step()


@pytest.mark.parametrize("name", ["centres", "atta", "sgdr"])
def test_each_example_resumes_within_an_epoch_to_the_same_bits(name, idea, monkeypatch):
    options = QUICK | {"method": f"idea.py:{name}", "checkpoint_minutes": 1e-9}
    whole = unshaken.train("small-cnn", DATA, **options)
    stop_at(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        unshaken.train("small-cnn", DATA, **options, out="run")
    with pytest.raises(InputError, match="never runs code that it names"):
        unshaken.resume("run", data=DATA)
    Path("idea.py").write_text(IDEA.replace("0.003", "0.3"))
    with pytest.raises(InputError, match="differs in: method"):
        unshaken.resume("run", data=DATA, method=options["method"])
    Path("idea.py").write_text(f"# A comment changes nothing.\n{IDEA}")
    resumed = unshaken.resume("run", data=DATA, method=options["method"])
    assert same_weights(resumed.model, whole.model)
    assert untimed(resumed.history) == untimed(whole.history)


class Untidy(nn.Module):
    """Keeps its state in every way that people do, and draws random numbers between epochs."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("seen", torch.zeros(0))
        self.steps, self.mean, self.array = 0, None, np.zeros(2)
        self.counts, self.recent = Counter(), deque(maxlen=3)

    def before_epoch(self, history):
        self.offset = torch.rand(()) + len(history)

    def forward(self, step):
        state = [self.steps, self.array.sum(), self.counts[3], sum(self.recent), self.seen.sum()]
        weight = (sum(state) + self.offset + (0 if self.mean is None else self.mean)).sin()
        return 0.1 * weight.float() * self.scale * step.logits("adversarial").square().mean()

    def after_step(self, step):
        self.steps, self.mean = self.steps + 1, step.logits("adversarial").mean()
        self.seen, self.array = torch.cat([self.seen, step.labels[:1]]), self.array + 0.5
        self.counts.update(step.labels.tolist())
        self.recent.append(int(step.labels[0]))

    def after_epoch(self, figures):
        figures["scale"] = self.scale.detach()


@pytest.mark.parametrize("step", [5, 6, 8])
def test_state_in_any_attribute_resumes_and_the_callers_object_is_left_alone(step, monkeypatch):
    term, model = Untidy(), tiny_cnn()
    options = QUICK | {"method": unshaken.method("fast").adding(term), "checkpoint_minutes": 1e-9}
    whole = unshaken.train(model, DATA, **options)
    assert term.steps == 0 and whole.parts["Untidy"].steps == 18
    assert whole.history[-1]["scale"] == whole.parts["Untidy"].scale != term.scale
    stop_at(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        unshaken.train(model, DATA, **options, out="run")
    again = unshaken.method("fast").adding(Untidy())
    resumed = unshaken.resume("run", model=model, data=DATA, method=again)
    assert untimed(resumed.history) == untimed(whole.history)
    assert "fast+Untidy" in unshaken.report("run").read_text("utf-8")


@pytest.mark.parametrize("name", ["fast", "nuat2-wa", "at-te-bs", "nuat-hybrid"])
def test_a_trainers_state_dict_is_the_whole_checkpoint(name):
    def trainer():
        method = unshaken.method(name).adding(Untidy())
        return unshaken.Trainer(tiny_cnn(), method, eps=0.1, epochs=4, batches=3, images=16)

    def steps(each, numbers):
        for number in numbers:
            torch.manual_seed(number)
            each.step(*patterns(16, seed=number), torch.arange(16))

    first, second = trainer(), trainer()
    steps(first, range(7))
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt"))
    for each in first, second:
        steps(each, range(7, 12))
    assert same_weights(first.model, second.model) and first.history == second.history


def test_hooks_are_called_in_their_documented_order_and_once_for_one_object():
    calls = []

    class Both:
        def attack(self, step):
            calls.append("attack")
            return step.images["clean"]

        def term(self, step):
            calls.append("term")
            return step.logits("adversarial").mean()

    hooks = re.findall(r"`(\w+)\(", PAGE.partition("## Hooks")[2].partition("A checkpoint")[0])
    for hook in hooks:
        setattr(Both, hook, lambda _, __, hook=hook: calls.append(hook))
    method = unshaken.method("at", attack=(both := Both()).attack, loss=[both.term])
    unshaken.Trainer(tiny_cnn(), method, eps=0.1, batches=1).step(*patterns(4))
    assert calls == [*hooks[:4], "attack", *hooks[4:6], "term", *hooks[6:]] and len(hooks) == 9


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 5}, {"mean": 0.5, "std": 0.2}])
def test_features_come_from_the_training_pass_with_their_gradient(options):
    model, checked = tiny_cnn(norm=False), []
    model[2].inplace = True

    def term(step):
        network = getattr(step.network.module, "network", step.network.module)
        scaled = (step.images["clean"] - options.get("mean", 0)) / options.get("std", 1)
        found, expected = step.features("0", "clean"), network[0](scaled)
        slopes = (
            torch.autograd.grad(each.square().sum(), network[0].weight, retain_graph=True)
            for each in (found, expected)
        )
        assert_close((found, next(slopes)), (expected, next(slopes)), atol=1e-3, rtol=1e-4)
        checked.append(found.min() < 0)  # as it was before the in-place ReLU
        return found.mean()

    method = unshaken.method("fgsm").adding(parts.Custom(name="t", function=term, layers=["0"]))
    unshaken.train(model, DATA, method=method, **QUICK | options | {"epochs": 1})
    assert len(checked) == 6 and all(checked)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": [parts.Custom(name="t", function=abs, layers=["9"])]}, "Unknown layer '9'"),
        ({"loss": [lambda step: step.features("0")]}, "Name that in its `layers`"),
        ({"attack": lambda step: step.labels}, "must return images"),
        ({"loss": [Untidy]}, r"is a class. Add \(\)"),
        ({"loss": [nn.LazyLinear(3)]}, "lazy layers"),
    ],
)
def test_a_faulty_part_is_explained(changes, message):
    with pytest.raises(InputError, match=message):
        unshaken.train(tiny_cnn(), DATA, method=unshaken.method("fgsm", **changes), **QUICK)


def test_a_method_in_a_file_serves_flags_configs_and_studies(idea, command, npz):
    line = "train --data toy.npz --eps 0.05 --epochs 1 --suite fgsm --json --method idea.py:centres"
    verdict = json.loads(command(line)[1])
    assert "centres" in unshaken.report("runs/toy-centres", out="t.md").read_text("utf-8")
    again = command("train --config runs/toy-centres/config.yaml --json --out again")[1]
    assert json.loads(again)["margin"] == verdict["margin"]

    Path("s.yaml").write_text(
        # Only the preset would be folded, which rounds differently.
        "settings: {data: toy.npz, eps: 0.05, epochs: 1, accelerate: never}\n"
        "columns: {Loss: {metric: loss}}\nrows:\n"
        "  Centres: {method: 'idea.py:centres'}\n"
        "  Off: {method: 'idea.py:centres', parts: {loss: {1: {weight: 0}}}}\n"
        "  Preset: {method: fast}\n"
    )

    def losses():
        return [cell["mean"] for cell in unshaken.reproduce("s.yaml", progress=False).cells]

    centres, off, preset = losses()
    assert centres > off == preset
    Path("idea.py").write_text(IDEA.replace("0.003", "0.03"))
    assert losses()[0] > centres


def test_a_renamed_method_gets_the_defaults_of_the_preset_that_it_came_from():
    mine = unshaken.method("fast", name="mine", lr=0.01)
    adapted = mine.with_defaults(lr=0.5, warmup=0.5)
    assert (adapted.lr, adapted.warmup) == (0.01, 0.5)


def test_a_teacher_in_eval_mode_is_not_trained():
    class Distillation(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.scale = tiny_cnn(3, seed=1).eval(), nn.Parameter(torch.ones(()))

        def forward(self, step):
            wanted = self.scale * self.teacher(step.images["clean"])
            return (step.logits("adversarial") - wanted).square().mean()

    method = unshaken.method("fbf").adding(term := Distillation())
    run = unshaken.train(tiny_cnn(3), patterns(60, 3), method=method, eps=0.01, epochs=2)
    trained = run.parts["Distillation"]
    assert same_weights(trained.teacher, term.teacher) and trained.scale != 1


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(()), persistent=False)


class Assorted(nn.Module):
    """Its weight comes from every kind of state that a `state_dict` leaves out."""

    def __init__(self, weight=0.01):
        super().__init__()
        self.weight, self.inner, self.own = weight, Tally(), nn.Parameter(torch.ones(()))
        self.adam, self.torch = torch.optim.Adam([self.own], 0.05), torch.Generator().manual_seed(1)
        self.python, self.numpy = random.Random(1), np.random.default_rng(1)
        self.legacy = np.random.RandomState(1)

    def forward(self, step):
        self.inner.calls += 1
        self.inner.total += torch.rand((), generator=self.torch)
        drawn = self.python.random() + self.numpy.random() + self.legacy.rand()
        scale = drawn + self.inner.calls + self.inner.total.item() + self.own.item()
        return self.weight * scale * step.logits("adversarial").square().mean()

    def after_update(self, step):
        self.own.grad = step.loss.sin()
        self.adam.step()


def with_terms(*terms, **options):
    method = unshaken.method("fbf", lr=0.02).adding(*terms)
    options = {"eps": 0.01, "epochs": 3, "batch_size": 20} | options
    return unshaken.train(tiny_cnn(3), patterns(60, 3), method=method, **options)


def interrupted(*terms):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        with_terms(*terms, out="run", callbacks=stop)


def test_generators_optimisers_and_inner_counters_resume_to_the_same_bits():
    interrupted(Assorted())
    resumed, whole = with_terms(Assorted(), out="run"), with_terms(Assorted())
    assert [row["loss"] for row in resumed.history] == [row["loss"] for row in whole.history]
    assert resumed.parts["Assorted"].own == whole.parts["Assorted"].own


def weighted(weight):
    return lambda step: weight * step.logits("adversarial").square().mean()


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        (Assorted(0.01), Assorted(0.02), "arguments"),
        (weighted(0.01), weighted(0.02), "arguments"),
        (weighted(0.01), lambda step: 0.01 * step.logits("adversarial").abs().mean(), "code"),
    ],
)
def test_another_part_of_the_same_name_is_another_run(first, second, difference):
    interrupted(first)
    with pytest.raises(InputError, match=f"differs in: parts' {difference}"):
        with_terms(second, out="run")
    assert len(with_terms(first, out="run").history) == 3


def test_namesakes_get_their_own_columns():
    row = with_terms(weighted(0.01), weighted(0.03), epochs=1).history[0]
    assert row["term_<lambda>_2"] == pytest.approx(3 * row["term_<lambda>"])


def test_a_finished_run_keeps_what_its_parts_have_learnt(idea):
    run = with_terms(idea["CentreLoss"](3, 128), out="run")
    saved = load_file("run/parts.safetensors")
    assert torch.equal(saved["CentreLoss.centres"], run.parts["CentreLoss"].centres)


def test_a_presets_watchdog_never_replaces_a_users_attack():
    calls = []

    def feeble(step):
        calls.append(step.clock.step)
        return step.images["clean"]

    method = unshaken.method("fast", attack=feeble)
    unshaken.train(tiny_cnn(3), patterns(90, 3), method=method, eps=0.2, epochs=9, batch_size=8)
    assert method.watchdog is None and calls == list(range(len(calls))) and len(calls) > 80


class Late(nn.Module):
    def forward(self, step):
        if not hasattr(self, "head"):
            self.head = nn.Linear(3, 1)
        return self.head(step.logits("adversarial")).mean()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (unshaken.method("fbf").adding(Late()), "made parameters after the run began"),
        (unshaken.method("fbf", schedule=lambda _: -1.0), "not a number from 0"),
        (unshaken.method("fbf", schedule=lambda _: None), "not a number from 0"),
        (unshaken.method("at-te-bs", attack=lambda s: s.images["clean"]), "shows no steps"),
    ],
)
def test_a_part_that_would_silently_do_nothing_is_refused(method, message):
    with pytest.raises(InputError, match=message):
        unshaken.train(tiny_cnn(3), patterns(60, 3), method=method, eps=0.01, epochs=1)
