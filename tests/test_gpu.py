"""What only a card can show. Run with: pytest -m gpu"""

import pytest
import torch
from torch.testing import assert_close
from toys import patterns, tiny_cnn

import unshaken
from unshaken import losses
from unshaken.runtime import hardware
from unshaken.training import acceleration
from unshaken.training.presets import PRESETS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no card")]
DATA = patterns(700, noise=0.3)
OPTIONS = {"eps": 0.05, "epochs": 5, "batch_size": 64, "device": "cuda"}


@pytest.fixture
def accelerators(monkeypatch):
    made, prepare = [], acceleration.Accelerator.prepare
    monkeypatch.setattr(
        acceleration.Accelerator, "prepare", lambda self, *a: made.append(self) or prepare(self, *a)
    )
    return made


@pytest.mark.parametrize("name", PRESETS)
def test_every_method_is_replayed_and_learns_what_it_learns_plainly(name, accelerators, capsys):
    quick, plain = (
        unshaken.train(tiny_cnn(), DATA, method=name, **OPTIONS, accelerate=how).history[-1]
        for how in ("auto", "never")
    )
    assert "Cannot" not in capsys.readouterr().err
    assert name == "nuat-hybrid" or accelerators[0].replayer.replays > 10
    assert quick["loss"] == pytest.approx(plain["loss"], rel=0.2, abs=0.05)


@pytest.mark.parametrize("bfloat16", [True, False])
def test_a_compiled_run_learns_and_resumes(bfloat16, accelerators, capsys, monkeypatch):
    if not bfloat16:
        monkeypatch.setattr(hardware, "has_bfloat16", lambda _: False)

    def stop(epoch):
        raise KeyboardInterrupt

    options = OPTIONS | {"method": "nuat-wa", "accelerate": "compile", "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        unshaken.train("small-cnn", DATA, **options, callbacks=stop)
    run = unshaken.resume("run", data=DATA)
    assert "Cannot" not in capsys.readouterr().err and accelerators[1].replayer.replays
    assert run.history[-1]["val_robust_accuracy"] > 0.9


def test_a_model_that_reads_from_the_device_still_trains(capsys):
    model = tiny_cnn()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0].max().item())
    assert unshaken.train(model, DATA, **OPTIONS).history[-1]["val_clean_accuracy"] > 0.9
    assert capsys.readouterr().err.count("Cannot record") == 1


def test_the_nuclear_norm_is_the_cpus():
    logits, reference = torch.randn(2, 150, 10)
    assert_close(
        losses.nuclear_norm(logits.cuda(), reference.cuda()).cpu(),
        losses.nuclear_norm(logits, reference),
    )


def test_the_verdict_is_the_cpus(victim):
    model, *data = victim
    on_gpu, on_cpu = (unshaken.evaluate(model, data, eps=0.1, device=d) for d in ("cuda", "cpu"))
    assert (on_gpu.robust != on_cpu.robust).sum() <= 1  # their random starts differ
