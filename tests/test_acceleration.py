"""The parts of the GPU path and their guards, on a CPU. test_gpu.py runs them together."""

import json
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_graphs import FakeGraphs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import Around, patterns, tiny_cnn, untimed

import unshaken
from unshaken import losses, models
from unshaken.acceleration import accelerator as acceleration
from unshaken.acceleration import compiling, replay
from unshaken.acceleration.folding import Folded, foldable
from unshaken.evaluation import batching, pair_attacks, target_model, verifier
from unshaken.runtime import Runtime

DATA, VAL = patterns(197, noise=0.3), patterns(8, seed=1)


@pytest.fixture
def accelerators(monkeypatch):
    """Makes the CPU take the GPU's path. Lists the accelerators that get made."""
    made, prepare = [], acceleration.Accelerator.prepare
    monkeypatch.setitem(acceleration.RECORDERS, "cpu", FakeGraphs)
    monkeypatch.setenv("UNSHAKEN_DATA", "cache")
    monkeypatch.setattr(losses, "USES_SVD", ())
    monkeypatch.setattr(Runtime, "shortcuts", lambda _: nullcontext())
    monkeypatch.setattr(
        acceleration.Accelerator, "prepare", lambda self, *a: made.append(self) or prepare(self, *a)
    )
    return made


def train(model, method, **options):
    """The history and the last weights."""
    seen = []
    options = {
        "eps": 0.1,
        "epochs": 4,
        "batch_size": 16,
        "val": VAL,
        "callbacks": seen.append,
    } | options
    run = unshaken.train(
        model, DATA, method=unshaken.method(method, selection={"steps": 1}), **options
    )
    return untimed(run.history), seen[-1].model.state_dict()


def test_a_model_whose_shapes_depend_on_data_says_so_once_and_runs_plainly(
    accelerators, capsys, monkeypatch
):
    monkeypatch.setattr(acceleration.Accelerator, "release", lambda _: None)
    model = Around(tiny_cnn(), before=lambda x: x + 0 * x[x > 0.5].sum()).double().train()
    assert_close(train(model, "nuat", epochs=2), train(model, "nuat", epochs=2, accelerate="never"))
    assert (
        capsys.readouterr().err.count("Cannot record") == 1 and not accelerators[0].replayer.replays
    )


def test_a_recording_that_goes_wrong_is_caught_and_leaves_no_trace(
    accelerators, capsys, monkeypatch
):
    monkeypatch.setattr("fake_graphs._replay", lambda calls: None)
    model = tiny_cnn().double()
    assert_close(train(model, "fbf", epochs=2), train(model, "fbf", epochs=2, accelerate="never"))
    assert "a replayed step differs from the plain one by 100%" in capsys.readouterr().err


def test_a_wrong_learning_rate_in_a_replay_is_caught(accelerators, capsys, monkeypatch):
    real = replay.HostValues.set_scalars
    monkeypatch.setattr(
        replay.HostValues, "set_scalars", lambda self: real(self) or self.scalars.mul_(2)
    )
    train(tiny_cnn().double(), "fast", epochs=1)
    assert "a replayed step differs" in capsys.readouterr().err


def test_a_python_value_that_a_recording_froze_is_caught_later(accelerators, capsys, monkeypatch):
    scale = [1.0]
    monkeypatch.setattr(replay, "USES_BEFORE_RECHECKING", 20)
    model = Around(tiny_cnn(), after=lambda logits: logits * scale[0]).double().train()
    options = {"method": "fbf", "eps": 0.1, "epochs": 2, "batch_size": 16, "val": VAL}
    unshaken.train(model, DATA, **options, callbacks=lambda _: scale.insert(0, 0.3))
    assert "a replayed step differs" in capsys.readouterr().err


def test_a_model_that_replaces_its_buffers_is_left_alone(accelerators, capsys):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(()))

        def forward(self, x):
            self.level = 0.9 * self.level + 0.1 * x.detach().mean()
            return x

    model = nn.Sequential(Tracking(), tiny_cnn()).double()
    assert_close(train(model, "fbf", epochs=1), train(model, "fbf", epochs=1, accelerate="never"))
    assert "buffers do not stay in place" in capsys.readouterr().err


def test_rounding_in_bfloat16_does_not_reject_a_right_fold(accelerators, capsys, monkeypatch):
    monkeypatch.setitem(acceleration.RECORDERS, "cpu", lambda: None)
    train("resnet18-x0.1", "fast", epochs=1, limit=16, precision="bfloat16")
    assert accelerators[0].networks[0].folded and "Cannot" not in capsys.readouterr().err


def test_only_a_long_job_is_compiled_and_with_no_graph_break(accelerators, monkeypatch, capsys):
    graphs = []

    def counting(graph, _, **__):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compiling, "BACKEND", counting)
    monkeypatch.setitem(acceleration.RECORDERS, "cpu", lambda: None)
    model = models.Standardised(
        models.build("wrn-10-1-x0.25", (3, 8, 8), 10), [0.5], [0.3]
    ).double()
    short = train(model, "nuat", epochs=2, batch_size=64)
    assert graphs == []
    monkeypatch.setattr(acceleration, "SECONDS_WORTH_COMPILING", 0)
    assert_close(train(model, "nuat", epochs=2, batch_size=64), short)
    # The reference pass, the attack's and the training pass. The short last batch adds none.
    assert len(graphs) == 3 and "Cannot" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        *("small-cnn", "m-lenet", "vgg11-x0.1", "resnet18-x0.1", "resnet18-nuat-x0.1"),
        *("preact-resnet18-x0.1", "wrn-10-1", "wrn-10-1-nuat", "imagenet-resnet18"),
    ],
)
def test_each_pass_of_a_named_network_traces_whole_in_bfloat16(name):
    model = models.Standardised(models.build(name, (3, 32, 32), 10), [0.5], [0.3])
    runtime, images = Runtime(torch.device("cpu"), bfloat16=True), torch.rand(2, 3, 32, 32)
    graphs = []

    def noting(graph, _):
        graphs.append(graph)
        return lambda *_: (torch.zeros(2, 10),)  # nothing runs, since a CPU may lack bfloat16

    torch.compiler.reset()
    forward = torch.compile(runtime.forward, backend=noting, fullgraph=True, dynamic=False)
    forward(model.train(), images)
    forward(Folded(model, foldable(model, images), torch.bfloat16).module, images.requires_grad_())
    assert len(graphs) == 2


def test_compiled_code_is_right_and_serves_the_next_process(tmp_path):
    def compile_once():
        environment = os.environ | {"UNSHAKEN_DATA": "cache"}
        environment.pop(compiling.CACHE, None)
        script = [sys.executable, Path(__file__).with_name("compiled_run.py")]
        return json.loads(subprocess.check_output(script, env=environment))

    cold, warm = compile_once(), compile_once()
    assert "compilation" in cold["acceleration"] and cold["gap"] < 1e-6
    assert cold["compiled"] > 0 and warm["compiled"] == 0 and warm["gap"] < 1e-6
    assert any(Path("cache/compiled").iterdir())


def test_a_compiler_that_fails_or_miscompiles_is_dropped(accelerators, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda model, x: -forward(model, x))
    model = tiny_cnn().double()
    assert_close(
        train(model, "fgsm", accelerate="compile"), train(model, "fgsm", accelerate="never")
    )
    assert "Cannot compile this model (its output differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "pairs"), [("resnet18-x0.1", 20), ("wrn-10-1-nuat", 3), ("m-lenet", 0)]
)
def test_folding_keeps_the_output_and_follows_the_weights(name, pairs):
    model, images = models.build(name, (3, 8, 8), 10), DATA[0][:8]
    folded = Folded(model, found := foldable(model, images))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    model(images).square().mean().backward()
    optimiser.step()
    folded.refresh()
    assert len(found) == pairs and not folded.module(images).requires_grad
    assert_close(folded.module(images), model.eval()(images), atol=1e-5, rtol=1e-4)


@given(st.integers(1, 150), st.sampled_from([2, 10, 100]), st.sampled_from([1e-6, 1.0, 1e4]))
def test_the_nuclear_norm_by_products_is_the_one_by_svd(count, classes, scale):
    generator = torch.Generator().manual_seed(count)
    spread = torch.logspace(0, -1, classes)
    logits = (scale * spread * torch.randn(count, classes, generator=generator)).requires_grad_()
    results = []
    for devices in ("cpu",), ():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(losses, "USES_SVD", devices)
            value = losses.nuclear_norm(logits, torch.zeros_like(logits))
        results.append((value / scale, count * torch.autograd.grad(value, logits)[0]))
    assert_close(*results, atol=2e-3, rtol=1e-4)


def test_the_nuclear_norm_by_products_at_zero_and_at_nan(monkeypatch):
    monkeypatch.setattr(losses, "USES_SVD", ())
    zero = torch.zeros(5, 10, requires_grad=True)
    assert not torch.autograd.grad(losses.nuclear_norm(zero, zero.detach()), zero)[0].any()
    assert losses.nuclear_norm(zero + torch.nan, zero).isnan()


def test_gpu_batching_pads_starts_in_bfloat16_and_reaches_the_same_verdict(victim, monkeypatch):
    model, *data = victim
    expected, calls = unshaken.evaluate(model, data, eps=0.1), set()
    monkeypatch.setitem(batching.BY_DEVICE, "cpu", replace(batching.ON_GPU, largest_batch=128))
    monkeypatch.setattr(target_model, "has_bfloat16", lambda _: True)

    def note(_, inputs, output):
        calls.add((len(output), output.dtype, output.requires_grad))

    with model.register_forward_hook(note):
        result = unshaken.evaluate(model, data, eps=0.1)
    assert torch.equal(result.robust, expected.robust)
    assert {size for size, _, searching in calls if searching} <= {2, 8, 16, 32, 64, 128}
    assert {kind for size, kind, searching in calls if searching and size > 8} == {
        torch.bfloat16,
        torch.float32,
    }
    assert all(
        kind == torch.float32 for size, kind, searching in calls if size > 8 and not searching
    )
    broken = result.adversarial[~result.robust]
    assert (model(broken).argmax(1) != data[1][~result.robust]).all()


@pytest.mark.parametrize(
    ("rough_from", "expected"),
    [(math.inf, {1: 1, 2: 2, 4: 4, 10: 10, 20: 0, 28: 20}), (0, {1: 1, 2: 2, 10: 10, 28: 0})],
    ids=["an ordinary model", "a rough model"],
)
def test_which_steps_of_a_gradient_search_are_in_bfloat16(
    rough_from, expected, victim, monkeypatch
):
    monkeypatch.setitem(batching.BY_DEVICE, "cpu", batching.ON_GPU)
    monkeypatch.setattr(target_model, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(verifier, "ROUGH", rough_from)
    kinds, found, ascend = [], {}, pair_attacks.ascend

    def watched(slope, rule, start, steps):
        kinds.clear()
        points = ascend(slope, rule, start, steps)
        found.setdefault(steps, kinds.count(torch.bfloat16))
        assert kinds == sorted(kinds, key=lambda kind: kind.itemsize)
        return points

    monkeypatch.setattr(pair_attacks, "ascend", watched)
    with victim[0].register_forward_hook(lambda _, __, logits: kinds.append(logits.dtype)):
        unshaken.evaluate(victim[0], victim[1:], eps=0.1, limit=30)
    assert expected.items() <= found.items()


@pytest.mark.parametrize(
    ("side", "eps", "native", "expected"),
    [
        (32, 0.1, True, True),
        (32, 0.1, False, False),
        (8, 0.1, True, False),
        (32, 1e-4, True, False),
    ],
    ids=["large", "emulated", "small network", "a budget that drowns in the rounding"],
)
def test_when_a_cpu_searches_in_bfloat16(side, eps, native, expected, monkeypatch):
    monkeypatch.setattr(target_model, "has_bfloat16", lambda _: native)
    body = [nn.Conv2d(3, 128, 1), nn.ReLU(), nn.Conv2d(128, 8, 1), nn.AdaptiveAvgPool2d(4)]
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(128, 10)).eval()
    with target_model.examined(model, torch.rand(2, 3, side, side), unshaken.Threat(eps)) as found:
        assert bool(found.in_bfloat16) == expected


def test_attacks_run_on_a_folded_copy_and_verdicts_on_the_model_itself(victim):
    model, images, _ = victim
    calls = []
    with (
        model[1].register_forward_hook(lambda layer, *_: calls.append(layer)),
        target_model.examined(model, images, unshaken.Threat(0.1)) as examined,
    ):
        calls.clear()
        folded = examined(images)
        assert not calls
        assert_close(folded, examined.classify(images)[1])
        assert calls == [model[1]]


def test_saturating_units_are_never_searched_in_bfloat16(victim, monkeypatch):
    monkeypatch.setitem(batching.BY_DEVICE, "cpu", batching.ON_GPU)
    monkeypatch.setattr(target_model, "has_bfloat16", lambda _: True)
    for change, rough in (torch.abs, True), (torch.sigmoid, False), (torch.tanh, False):
        model = Around(victim[0], before=lambda x, change=change: x + 0.01 * change(x))
        with target_model.examined(model, victim[1], unshaken.Threat(0.1)) as examined:
            assert bool(examined.in_bfloat16) == rough


def test_a_batch_shrinks_to_what_a_gpu_has_room_for(monkeypatch):
    model, image = nn.Sequential(nn.Tanh(), nn.Tanh()), torch.rand(1, 1, 10, 10)
    each = 2 * 100 * 4  # both layers keep their output
    for images, expected in (10_000, 1024), (300, 256), (20, 16), (0, 2):
        monkeypatch.setattr(
            batching, "spare_memory", lambda _, n=images: n * each * batching.HEADROOM
        )
        assert batching.ON_GPU.batch_size(model, image) == expected


def test_validation_on_a_gpu_has_few_shapes_and_the_same_score(victim, monkeypatch):
    model, *val = victim
    options = {"method": "gat", "eps": 0.1, "epochs": 1, "batch_size": 6, "limit": 12, "val": val}
    options["fine_tune"] = False
    sizes = set()
    (expected,) = untimed(unshaken.train(model, DATA, **options, precision="float32").history)
    monkeypatch.setitem(batching.BY_DEVICE, "cpu", batching.ON_GPU)
    with model.register_forward_hook(lambda _, __, logits: sizes.add(len(logits))):
        found = untimed(unshaken.train(model, DATA, **options, precision="float32").history)
    assert found == [expected] and 0 < expected["val_robust_accuracy"] < 1
    assert 128 in sizes and sizes <= {2, 4, 6, 16, 32, 64, 128}


def test_a_compiler_that_is_missing_is_reported(accelerators, monkeypatch, capsys):
    def missing(*_, **__):
        raise OSError("no C compiler")

    monkeypatch.setattr(compiling, "BACKEND", missing)
    options = {"eps": 0.1, "epochs": 1, "val": VAL, "accelerate": "compile"}
    assert "compilation" not in unshaken.train(tiny_cnn(), DATA, **options).acceleration
    assert capsys.readouterr().err.count("Cannot compile") == 1


class Annealed(nn.Module):
    """Its own code changes a number, and replaces a weight's data, as it trains."""

    def __init__(self):
        super().__init__()
        self.network, self.contrast = tiny_cnn(), 1.0

    def forward(self, x):
        if self.training:
            self.contrast *= -0.99
            self.network[-1].weight.data = self.network[-1].weight.data.clamp(-0.05, 0.05)
        return self.network(self.contrast * x)


@pytest.mark.parametrize("network", [tiny_cnn, Annealed])
def test_a_cpu_folds_batch_norm_for_attacks_and_trains_the_same(network):
    model, options = network().double(), {"eps": 0.1, "epochs": 2, "method": "at", "val": VAL}
    folded, plain = (
        unshaken.train(model, DATA, accelerate=a, **options) for a in ("auto", "never")
    )
    assert (folded.acceleration, plain.acceleration) == (("folding",), ())
    assert_close(folded.model.state_dict(), plain.model.state_dict())


class Awkward(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.conv, self.norm, *_, self.head = tiny_cnn()
        self.ghost, self.quirk = nn.BatchNorm1d(10), quirk
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False) if self.quirk == "float32" else nullcontext():
            y = self.norm(raw := self.conv(x))
        z = self.head((y.relu() + (raw if self.quirk == "shortcut" else 0)).flatten(1))
        return torch.cat([*map(self.ghost, z.chunk(2))]) if self.quirk == "ghost" else z


@pytest.mark.parametrize(
    ("quirk", "folds"), [("float32", False), ("shortcut", False), ("ghost", True)]
)
def test_a_model_that_folding_would_change_trains_plainly(quirk, folds):
    options = {"eps": 0.1, "epochs": 1, "val": VAL, "precision": "bfloat16"}
    assert bool(unshaken.train(Awkward(quirk), DATA, **options).acceleration) == folds


def test_a_users_term_trains_the_weights_through_an_eval_mode_pass():
    def term(step):
        return nn.functional.cross_entropy(
            step.network.evaluating(step.images["clean"]), step.labels
        )

    model, method = tiny_cnn().double(), unshaken.method("fgsm").adding(term)
    assert_close(train(model, method), train(model, method, accelerate="never"))
