"""The whole product on a second device.

`pytest -m gpu` uses a CUDA GPU. With `--fake-gpu`, it uses the one in fake_gpu.py.
"""

import gc
from pathlib import Path

import fake_gpu
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toys import Around, brief_methods, patterns, save_folder, teacher_for, tiny_cnn, untimed

import unshaken
from unshaken import attacks, losses
from unshaken.acceleration.folding import Folded
from unshaken.data import as_floats
from unshaken.evaluation.batching import ON_GPU
from unshaken.methods.parts.guard import Guard, Onset
from unshaken.runs import RunFolder
from unshaken.runtime import hardware
from unshaken.training import batches, checkpoint_writer
from unshaken.training.checkpoint_writer import CheckpointWriter

pytestmark = pytest.mark.gpu
DATA, VAL, METHODS = patterns(128, noise=0.3), patterns(8, seed=1), brief_methods()
EVERYTHING_BUT_COMPILATION = ("folding", "graphs")


@pytest.fixture
def train(gpu):
    def run(model, method="fast", data=DATA, **options):
        usual = {"eps": 0.05, "epochs": 3, "batch_size": 16, "val": VAL, "device": gpu}
        usual["teacher"] = teacher_for(method)
        method = unshaken.method(method, selection={"steps": 1})
        return unshaken.train(model, data, method=method, **usual | options)

    return run


@pytest.fixture
def real_gpu(gpu):
    if gpu == fake_gpu.NAME:
        pytest.skip("only a real GPU has this")


def stop(epoch):
    raise KeyboardInterrupt


def assert_same_run(ours, theirs):
    close = {"rtol": 1e-4, "atol": 1e-6, "check_dtype": False}
    assert_close(untimed(ours.history), untimed(theirs.history), **close)
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), **close)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_replayed_and_trains_as_it_does_plainly(name, train, monkeypatch):
    folds, refresh = [], Folded.refresh
    monkeypatch.setattr(Folded, "refresh", lambda self: folds.append(self) or refresh(self))
    model = nn.Sequential(nn.Dropout(0.1), tiny_cnn()).double()
    quick = train(model, METHODS[name])
    assert isinstance(folds[-1].module[1][1], nn.Identity)
    assert quick.acceleration == EVERYTHING_BUT_COMPILATION
    assert_same_run(quick, train(model, METHODS[name], accelerate="never"))


def test_a_run_that_starts_to_average_midway_is_replayed_on_both_sides(train, monkeypatch):
    monkeypatch.setattr(Guard, "onset", lambda *_: Onset(1, 0.005))
    quick = train(model := tiny_cnn().double())
    assert quick.acceleration == EVERYTHING_BUT_COMPILATION
    assert_same_run(quick, train(model, accelerate="never"))


@pytest.mark.parametrize("name", ["fast", "adam", "nuat2-wa", "at-te-bs"])
def test_a_run_resumes_on_the_gpu_or_off_it(name, train):
    model = tiny_cnn().double()
    for folder in "on", "off":
        with pytest.raises(KeyboardInterrupt):
            train(model, METHODS[name], out=folder, callbacks=stop)
    resumed = unshaken.resume("on", model=model, data=DATA, val=VAL)
    assert resumed.acceleration == EVERYTHING_BUT_COMPILATION
    assert_same_run(resumed, train(model, METHODS[name]))
    assert len(unshaken.resume("off", model=model, data=DATA, val=VAL, device="cpu").history) == 3


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_either_precision_learns(precision, train):
    run = train("small-cnn", precision=precision, augment="crop-flip", data=patterns(320), epochs=4)
    assert run.acceleration == EVERYTHING_BUT_COMPILATION
    assert run.history[-1]["loss"] < 0.9 * run.history[0]["loss"]


@pytest.mark.parametrize(("method", "activation"), [("fast", "silu"), ("fgsm", "relu")])
def test_the_usual_model_is_a_resnet_and_opens_again(method, activation, train):
    run = train(
        None,
        method,
        data=patterns(20),
        epochs=1,
        out="run",
        precision="float32",
        accelerate="never",
    )
    assert (run.config.model, run.config.activation) == ("resnet18", activation)
    assert_close(unshaken.load("run")(VAL[0]), run.model(VAL[0]))


def test_models_and_data_come_back_where_they_were(train, gpu):
    def place_of(run):
        return next(run.model.parameters()).device.type

    there = [tensor.to(gpu) for tensor in DATA]
    assert place_of(train(tiny_cnn().to(gpu), data=there, epochs=1, device="cpu")) == gpu
    assert place_of(train(tiny_cnn(), data=there, epochs=1)) == "cpu"
    poisoned = unshaken.method("fgsm").adding(
        lambda step: step.logits("adversarial").mean() * (torch.nan if step.clock.epoch else 0)
    )
    with pytest.raises(unshaken.TrainingError) as failure:
        train(tiny_cnn(), poisoned)
    assert place_of(failure.value.run) == "cpu"


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "l2", "eps": 0.5},
        {"epochs": None, "minutes": 0.05},
        {"phases": [{"start": 0, "image_size": 6, "batch_size": 8}, {"start": 0.5}]},
        {"micro_batch_size": 8, "epochs": 1},
        {"extra": patterns(90, seed=4), "teacher": tiny_cnn(), "epochs": 1},
    ],
    ids=lambda options: [*options][-1],
)
def test_other_settings_train(options, train, capsys):
    pooled = nn.Sequential(*tiny_cnn()[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    run = train(pooled, **options)
    assert not torch.equal(run.model[0].weight, pooled[0].weight)
    assert "Cannot" not in capsys.readouterr().err


def test_a_model_that_reads_from_the_device_says_so_once_and_trains_plainly(train, capsys):
    model = Around(tiny_cnn(), before=lambda x: x / x.max().item()).double().train()
    assert_same_run(run := train(model), train(model, accelerate="never"))
    assert capsys.readouterr().err.count("Cannot record") == 1 and run.acceleration == ("folding",)


def test_a_model_that_draws_on_the_host_is_not_replayed(train, capsys):
    model = Around(tiny_cnn(), before=lambda x: x * (0.9 + 0.1 * torch.rand(()))).train()
    assert train(model, epochs=1).acceleration == ("folding",)
    assert "draws random numbers on the host" in capsys.readouterr().err


def test_the_commands_take_a_folder_of_photos_to_an_export(command, gpu):
    save_folder("photos", *patterns(90, 3, shape=(3, 12, 12)))
    on_gpu = f"--eps 4/255 --device {gpu}"
    training = f"train --data photos --epochs 2 --batch-size 16 --suite quick {on_gpu}"
    for line in (
        f"{training} --model small-cnn --augment resized-crop --out a",
        f"{training} --model a --out b",  # fine-tuning, with its warm-up
        f"eval b --suite quick --out audit --png {on_gpu}",
        f"predict b photos/0 --device {gpu}",
        f"attack b photos/1 --out attacked {on_gpu}",
        "export b --out model.pt2",
    ):
        code, _, said = command(line)
        assert code == 0 and "Cannot" not in said, (line, said)
    assert Path("b/report.html").exists() and Path("audit/report.html").exists()


@pytest.mark.parametrize(("norm", "budgets"), [("linf", [0.1, 0.05]), ("l2", [1.0])])
def test_the_verdict_is_the_cpus(norm, budgets, victim, gpu):
    model, images, labels = victim
    ours, theirs = (
        unshaken.evaluate(model, (images, labels), eps=budgets, norm=norm, device=device)
        for device in (gpu, "cpu")
    )
    assert (ours.robust != theirs.robust).sum() <= 1  # their random starts differ
    assert torch.equal(model(ours.adversarial).argmax(1) == labels, ours.robust)


@pytest.mark.parametrize(
    "disguise",
    [
        {"after": lambda z: z.softmax(1)},
        {"before": lambda x: (x * 255).round() / 255},
        {"before": lambda x: x.detach()},
        {"after": lambda z: z + 0.01 * torch.randn_like(z)},
    ],
    ids=["softmax", "rounding", "detached", "random"],
)
def test_a_disguise_is_seen_through(disguise, victim, gpu):
    model, *data = victim
    plain, disguised = (
        unshaken.evaluate(each, data, eps=26 / 255, limit=24, suite="quick", device=gpu)
        for each in (model, Around(model, **disguise))
    )
    assert disguised.robust.sum() <= plain.robust.sum() + 1 < 24


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", attacks.ATTACKS)
def test_every_attack_raises_the_loss_within_its_budget(name, norm, victim, gpu):
    model, (images, labels) = victim[0], (tensor[:8] for tensor in victim[1:])
    options = {"fgsm": {}, "transfer": {"source": model}}.get(name, {"steps": 5})
    threat = unshaken.Threat(0.05 if norm == "linf" else 0.5, norm)
    found = unshaken.attack(
        model, images.to(gpu), labels, name, eps=threat.eps, norm=norm, device=gpu, **options
    )
    assert (
        found.device.type == gpu and threat.length(found.cpu() - images).max() < threat.eps + 1e-5
    )
    assert (
        losses.margin(model(found.cpu()), labels).sum() < losses.margin(model(images), labels).sum()
    )


def test_other_threats_and_certificates_are_the_cpus(victim, gpu):
    model, *data = victim
    options = {"threats": ["linf:0.03", "l1:1"], "first": 12, "certify": True, "corruptions": True}
    ours, theirs = (unshaken.evaluate(model, data, **options, device=d) for d in (gpu, "cpu"))
    assert torch.equal(ours.certified, theirs.certified) and ours.certified.any()
    assert (ours.robust != theirs.robust).sum() <= 1


@pytest.mark.parametrize(
    "options", [{"method": "ibp"}, {"method": "gaussian", "norm": "l2"}, {"norm": "l1", "eps": 1}]
)
def test_training_for_them_works(options, gpu):
    options = {"eps": 0.05, "epochs": 3, "batch_size": 16, "val": VAL, "device": gpu} | options
    assert unshaken.train(tiny_cnn(), DATA, **options).history[-1]["val_clean_accuracy"] > 0.8


def test_the_nuclear_norm_is_the_cpus(gpu):
    logits, reference = torch.randn(2, 150, 10)
    assert_close(
        losses.nuclear_norm(logits.to(gpu), reference.to(gpu)).cpu(),
        losses.nuclear_norm(logits, reference),
    )


@pytest.mark.parametrize("bfloat16", [True, False])
def test_a_compiled_run_learns(bfloat16, train, real_gpu, monkeypatch):
    if not bfloat16:
        monkeypatch.setattr(hardware, "has_bfloat16", lambda _: False)
    run = train("small-cnn", "nuat-wa", patterns(700), accelerate="compile", epochs=5)
    assert run.acceleration == ("folding", "compilation", "graphs")
    assert run.history[-1]["val_clean_accuracy"] > 0.8


@pytest.mark.parametrize(("name", "reads"), [("nuat-wa", 0), ("mlcat-wp-te-bs", 0), ("fast", 1)])
def test_the_host_waits_for_a_step_only_after_an_audit(name, reads, train, gpu, monkeypatch):
    if gpu != fake_gpu.NAME:
        pytest.skip("only the fake GPU counts")
    counts, step = [], unshaken.Trainer.step
    monkeypatch.setattr(
        unshaken.Trainer,
        "step",
        lambda *given: counts.append(fake_gpu.traffic["reads"]) or step(*given),
    )
    train(tiny_cnn(), METHODS[name], patterns(400), batch_size=8, epochs=1)
    assert counts[-1] - counts[-20] == reads  # by then, each kind of step has been checked


def test_two_scheduled_weights_are_replayed(train):
    method = unshaken.method("nuat").adding(
        {"kind": "cross-entropy", "weight": {"kind": "ramp", "points": {0: 0.1, 1: 1}}}
    )
    quick = train(model := tiny_cnn().double(), method)
    assert quick.acceleration == EVERYTHING_BUT_COMPILATION
    assert_same_run(quick, train(model, method, accelerate="never"))


def test_pixels_are_the_same_floats_on_every_device(gpu):
    levels = torch.arange(256).byte()
    assert torch.equal(as_floats(levels.to(gpu)).cpu(), as_floats(levels))


def test_data_that_does_not_fit_trains_the_same(train, monkeypatch):
    resident = train(model := tiny_cnn().double())
    monkeypatch.setattr(batches, "_room", lambda _: 0)
    assert_same_run(train(model), resident)


@pytest.mark.parametrize(("seconds", "writes"), [(0, 3), (1000, 2)])
def test_quick_epochs_share_a_write_and_an_error_loses_none(seconds, writes, train, monkeypatch):
    written, write, begin = [], CheckpointWriter._write, unshaken.Trainer.begin_epoch
    model = tiny_cnn().double()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint_writer, "SECONDS_BETWEEN_WRITES", seconds)
        patch.setattr(CheckpointWriter, "_write", lambda *given: written.append(write(*given)))
        patch.setattr(
            unshaken.Trainer,
            "begin_epoch",
            lambda self: (stop if self.clock.epoch == 2 else begin)(self),
        )
        train(model, out="run")
    assert len(written) == writes and len(RunFolder("run").history()) == 2
    assert_same_run(unshaken.resume("run", model=model, data=DATA, val=VAL), train(model))
    assert_close(unshaken.load("run", model=model).state_dict(), train(model).model.state_dict())


def test_no_graph_outlives_its_run(train, real_gpu):
    train(tiny_cnn())
    gc.collect()
    gc.disable()
    try:
        train(tiny_cnn())
        assert not [each for each in gc.get_objects() if type(each) is torch.cuda.CUDAGraph]
    finally:
        gc.enable()


def test_large_pictures_fill_a_gpu(real_gpu):
    pictures = torch.rand(2, 3, 224, 224, device="cuda")
    assert ON_GPU.batch_size(nn.Conv2d(3, 8, 7, 4).cuda(), pictures) >= 256
