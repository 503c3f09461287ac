"""Everything about the GPU path that a CPU can check. test_gpu.py has the rest."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tape import Tape
from torch import nn
from torch.testing import assert_close
from toys import Around, patterns, tiny_cnn, untimed

import unshaken
from unshaken import losses, models
from unshaken.evaluation import pace, subject
from unshaken.runtime import Runtime, compiling, hardware, replay
from unshaken.runtime.folding import Folded, foldable
from unshaken.training import acceleration
from unshaken.training.presets import PRESETS

DATA, VAL = patterns(197, noise=0.3), patterns(8, seed=1)


@pytest.fixture
def accelerators(monkeypatch):
    """Makes the CPU take the GPU's path. Lists the accelerators that get made."""
    made, prepare = [], acceleration.Accelerator.prepare
    monkeypatch.setitem(acceleration.RECORDERS, "cpu", Tape)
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


def shortened(name):
    """Two steps of an attack or of a weight search show all that ten do."""
    method = PRESETS[name]
    if getattr(method.attack, "steps", 1) > 2:
        method = method.but(attack={"steps": 2})
    return (
        method.but(perturbation={"rounds": min(2, method.perturbation.rounds)})
        if method.perturbation
        else method
    )


CASES = {name: shortened(name) for name in PRESETS} | {
    "adam": shortened("fbf").but(optimiser={"kind": "adam"}, lr=0.005),
    "muon in a cycle": shortened("nuat-wa").but(optimiser={"kind": "muon"}, lr=0.01, warmup=0.2),
    "escalating": shortened("fast").but(watchdog={"every": 12, "tolerance": 0, "collapse": 0.01}),
}


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_with_folded_batch_norm_train_as_plain_ones_do(name, accelerators, capsys):
    model = nn.Sequential(nn.Dropout(0.1), tiny_cnn()).double()
    plain = train(model, CASES[name], accelerate="never")
    assert_close(train(model, CASES[name]), plain, rtol=1e-5, atol=1e-7, check_dtype=False)
    (accelerator,), said = accelerators, capsys.readouterr().err
    assert "Cannot" not in said and isinstance(
        accelerator.networks[0].folded.twin[1][1], nn.Identity
    )
    assert accelerator.replayer.replays >= 16  # of 52 steps


@pytest.mark.parametrize(
    "quirk",
    [lambda x: x / x.max().item(), lambda x: x + 0 * x[x > 0.5].sum()],
    ids=["host read", "shape from data"],
)
def test_a_model_that_cannot_be_recorded_says_so_once_and_runs_plainly(quirk, accelerators, capsys):
    model = Around(tiny_cnn(), before=quirk).double().train()
    assert_close(train(model, "nuat", epochs=2), train(model, "nuat", epochs=2, accelerate="never"))
    assert (
        capsys.readouterr().err.count("Cannot record") == 1 and not accelerators[0].replayer.replays
    )


def test_a_recording_that_goes_wrong_is_caught_and_leaves_no_trace(
    accelerators, capsys, monkeypatch
):
    monkeypatch.setattr("tape._replay", lambda calls: None)
    model = tiny_cnn().double()
    assert_close(train(model, "fbf", epochs=2), train(model, "fbf", epochs=2, accelerate="never"))
    assert "a replayed step differs from the plain one by 100%" in capsys.readouterr().err


def test_a_wrong_learning_rate_in_a_replay_is_caught(accelerators, capsys, monkeypatch):
    real = replay.Script.set_dials
    monkeypatch.setattr(replay.Script, "set_dials", lambda self: real(self) or self.dials.mul_(2))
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
    assert "replaces its buffers" in capsys.readouterr().err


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
    assert len(found) == pairs and not folded.twin(images).requires_grad
    assert_close(folded.twin(images), model.eval()(images), atol=1e-5, rtol=1e-4)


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


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "nuat-hybrid"])
def test_no_tensor_of_a_step_is_left_on_the_host(name, monkeypatch):
    """The meta device has no values, and refuses to mix with the CPU."""
    monkeypatch.setattr(type(PRESETS[name].optimiser), "build", lambda *_: None)
    trainer = unshaken.Trainer(
        tiny_cnn().to("meta"), shortened(name), eps=0.1, batches=10, epochs=10, images=9
    )
    trainer.clock.step, rows = 71, torch.arange(4, device="meta")
    with trainer.loss(torch.empty(4, 3, 8, 8, device="meta"), rows, rows) as loss:
        loss.backward()
    assert loss.is_meta and all(table.is_meta for table in trainer.tables.values())


def test_a_gpus_pace_pads_batches_opens_in_bfloat16_and_reaches_the_same_verdict(
    victim, monkeypatch
):
    model, *data = victim
    expected, calls = unshaken.evaluate(model, data, eps=0.1), set()
    monkeypatch.setitem(pace.PACES, "cpu", replace(pace.ON_GPU, largest_batch=128))
    monkeypatch.setattr(subject, "has_bfloat16", lambda _: True)

    def note(_, inputs, output):
        calls.add((len(output), output.dtype, output.requires_grad))

    with model.register_forward_hook(note):
        result = unshaken.evaluate(model, data, eps=0.1)
    assert torch.equal(result.robust, expected.robust)
    assert {size for size, _, searching in calls if searching} <= {2, 8, 16, 32, 64, 128}
    assert {kind for _, kind, searching in calls if searching} == {torch.bfloat16, torch.float32}
    assert all(
        kind == torch.float32 for size, kind, searching in calls if size > 8 and not searching
    )
    broken = result.adversarial[~result.robust]
    assert (model(broken).argmax(1) != data[1][~result.robust]).all()


def test_a_verdict_on_a_gpu_switches_tensor_float_off_and_on_again():
    convolutions = torch.backends.cudnn.conv
    with hardware.full_precision(torch.device("cuda")):
        assert not torch.backends.cudnn.allow_tf32 and convolutions.fp32_precision != "tf32"
    assert torch.backends.cudnn.allow_tf32 and convolutions.fp32_precision == "tf32"
