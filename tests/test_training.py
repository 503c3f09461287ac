"""`train`, `load` and `resume`, and the run folder."""

import copy
import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from toys import Around, patterns, same_weights, tiny_cnn, untimed

import unshaken
from unshaken import InputError, TrainingError
from unshaken.runs import files
from unshaken.training import validation
from unshaken.training.validation import Score

DATA = patterns(200)


def train(model="small-cnn", data=DATA, **options):
    defaults = {"eps": 0.05, "epochs": 2, "batch_size": 32, "progress": False}
    return unshaken.train(model, data, **defaults | options)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def script_scores(monkeypatch, *scores):
    remaining = iter(scores)
    monkeypatch.setattr(validation.Validator, "_score", lambda *_: Score(*next(remaining)))


def interrupt_at(monkeypatch, step):
    real_step = unshaken.Trainer.step

    def failing(trainer, *batch):
        if trainer.clock.step == step:
            monkeypatch.setattr(unshaken.Trainer, "step", real_step)
            raise KeyboardInterrupt
        return real_step(trainer, *batch)

    monkeypatch.setattr(unshaken.Trainer, "step", failing)


def test_training_leaves_no_mark_on_its_caller(tmp_path):
    model, (images, labels) = tiny_cnn(), DATA
    model[2].eval()
    before, pixels = copy.deepcopy(model), images.clone()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with torch.no_grad():
        run = train(model, (images, labels), augment="crop-flip")
        assert not torch.is_grad_enabled()
    assert same_weights(model, before) and not same_weights(model, run.model)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(images, pixels) and torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all() and states[2] == random.getstate()
    assert not any(layer.training for layer in run.model.modules())
    assert list(tmp_path.iterdir()) == []


def test_the_seed_decides_the_run():
    first, again, other = (train(seed=seed).model for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_the_folder_holds_the_run():
    run = train(method="nuat-wa", out="run")
    with Path("run/metrics.csv").open() as file:
        assert [
            {k: float(v) for k, v in row.items()} for row in csv.DictReader(file)
        ] == run.history
    assert {"val_robust_accuracy", "live_val_robust_accuracy"} <= run.history[0].keys()
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    expected = {"format": 3, "method": "nuat-wa", "lr": 0.1, "val": 20, "augment": "none"}
    assert config.items() >= expected.items()
    assert same_weights(unshaken.load("run"), run.model)
    assert not same_weights(unshaken.load("run", "last"), unshaken.load("run", "last", live=True))


def test_a_run_of_a_python_model_needs_that_model_again():
    run = train(tiny_cnn(), out="run")
    with pytest.raises(InputError, match="Pass the network again"):
        unshaken.load("run")
    blank = tiny_cnn(seed=5)
    assert same_weights(unshaken.load("run", model=blank), run.model)
    assert same_weights(blank, tiny_cnn(seed=5))
    with pytest.raises(InputError, match="do not fit"):
        unshaken.load("run", model=tiny_cnn(classes=3))


def test_a_run_can_start_from_another():
    first = train(out="first", activation="silu")
    second = train("first", epochs=1, lr=1e-9, method="at")
    assert (second.config.model, second.config.activation) == ("small-cnn", "silu")
    torch.testing.assert_close(second.model[0].weight, first.model[0].weight)


@pytest.mark.parametrize("method", ["fast", "mlcat-wp-te-bs", "nuat2-wa", "nuat-hybrid"])
def test_an_interrupted_run_ends_on_the_same_weights(method, monkeypatch):
    options = {"method": method, "epochs": 4, "augment": "crop-flip"}
    whole = train(tiny_cnn(), **options, out="whole")
    interrupt_at(monkeypatch, step=20)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_cnn(), **options, out="broken")
    Path("broken").rename("moved")
    resumed = unshaken.resume("moved", model=tiny_cnn(seed=7), data=DATA)
    assert untimed(resumed.history) == untimed(whole.history)
    assert same_weights(*(unshaken.load(f, "last", model=tiny_cnn()) for f in ("whole", "moved")))
    before = snapshot("moved")
    assert same_weights(unshaken.resume("moved", model=tiny_cnn()).model, whole.model)
    assert snapshot("moved") == before


def test_only_the_same_settings_continue_an_unfinished_run(monkeypatch):
    interrupt_at(monkeypatch, step=8)
    with pytest.raises(KeyboardInterrupt):
        train(out="run")
    before = snapshot("run")
    for change, named in ({"lr": 0.5}, "lr"), ({"data": patterns(200, seed=3)}, "data"):
        with pytest.raises(InputError, match=f"unfinished run that differs in: {named}"):
            train(out="run", **change)
    with files.claimed(Path("run")), pytest.raises(InputError, match="in use by another process"):
        train(out="run")
    assert snapshot("run") == before
    assert same_weights(train(out="run").model, train().model)
    with pytest.raises(InputError, match="already holds a finished run"):
        train(out="run")


def test_other_files_are_never_overwritten():
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    for out, reason in ("mine", "not empty"), ("mine/config.yaml", "Cannot use"):
        with pytest.raises(InputError, match=reason):
            train(out=out)
    assert snapshot("mine") == {"config.yaml": b"precious"}


@pytest.mark.parametrize("method", ["at", "nuat"])
def test_a_nan_stops_the_run_and_keeps_the_last_good_epoch(method):
    def poison(step):
        return step.logits("adversarial").sum() * (torch.nan if step.clock.step == 14 else 0)

    with pytest.raises(TrainingError, match=r"diverged in epoch 3.*up to epoch 2") as failure:
        train(method=unshaken.method(method).adding(poison), epochs=4, out="run")
    assert len(failure.value.run.history) == 2
    for model in failure.value.run.model, unshaken.load("run", "last"):
        assert model(DATA[0]).isfinite().all()


def test_a_checkpoint_that_predicts_one_class_is_never_best(monkeypatch):
    script_scores(monkeypatch, (0.5, 0.5, True), (0.8, 0.3, False), (0.5, 0.5, True))
    assert train(method="at", epochs=3).best_epoch == 2


def test_fast_prefers_a_later_epoch_that_is_only_a_little_behind_the_peak(monkeypatch):
    script_scores(monkeypatch, *[(0.8, robust, False) for robust in (0.5, 0.485, 0.47)])
    assert train(method="fast", epochs=3).best_epoch == 2


def test_a_run_that_only_ever_predicts_one_class_says_so():
    blind = Around(tiny_cnn(2, norm=False), before=lambda x: x * 0)
    assert "Training failed" in train(blind, patterns(200, 2), method="at").findings[0]


def test_fbfs_early_stop_keeps_the_epoch_before_the_drop(monkeypatch):
    fine, fallen = (0.8, 0.6, False), (0.9, 0.3, False)
    script_scores(monkeypatch, fine, fine, fine, fine, fallen)
    run = train(method=unshaken.method("fbf", selection={"stop_on_drop": 0.2}), epochs=5)
    assert len(run.history) == 2 and "Stopped early" in run.findings[0]


def test_selecting_on_test_images_is_labelled_in_the_verdict(npz):
    run = train(data=npz, select_on="test", out="run")
    assert json.loads(Path("run/run.json").read_text())["sizes"] == {"train": 300, "val": 40}
    assert "Selected on test data" in run.findings[0]
    assert run.findings[0] in unshaken.evaluate("run", suite="quick").findings


def test_minutes_fit_the_schedule_to_the_clock(monkeypatch):
    now, real_step = [0.0], unshaken.Trainer.step

    def slow_step(trainer, *batch):
        now[0] += 3
        return real_step(trainer, *batch)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(unshaken.Trainer, "step", slow_step)
    run = train(method="nuat-wa", epochs=None, minutes=1)
    assert (now[0], len(run.history)) == (60, 4)  # three epochs of six steps, and two steps more
    assert run.history[-1]["lr"] == pytest.approx(0.1 * 0.05 / 0.75)


def test_a_last_batch_of_one_image_trains_with_batch_norm():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10), nn.BatchNorm1d(10))
    run = train(model, patterns(65), val=patterns(10), method="at")
    assert run.model[2].num_batches_tracked == 2 * run.best_epoch


@pytest.mark.parametrize("method", ["fast", "at-awp", "nuat-wa"])
def test_frozen_layers_stay_frozen(method):
    model = tiny_cnn()
    model[0].requires_grad_(False)
    model[1].eval()
    trained = train(model, method=method).model
    assert same_weights(trained[0], model[0])
    assert torch.equal(trained[1].running_mean, model[1].running_mean)
    assert not torch.equal(trained[4].weight, model[4].weight)


def test_a_model_that_flattens_with_view_trains():
    features, head = tiny_cnn()[:3], tiny_cnn()[4]
    model = nn.Sequential(Around(features, after=lambda x: x.view(len(x), -1)), head).train()
    assert train(model, epochs=4).history[-1]["val_clean_accuracy"] > 0.9


def with_weight_norm(model):
    nn.utils.weight_norm(model[0])
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "quirk",
    [
        torch.jit.script,
        with_weight_norm,
        lambda model: Around(model, before=lambda x: x.sub_(0.5)).train(),
        lambda model: Around(model, after=lambda z: z.squeeze().log_softmax(dim=1)).train(),
        lambda model: model[:4].append(nn.LazyLinear(10)),
    ],
)
@pytest.mark.parametrize("method", ["fast", "nuat-wa"])
def test_a_model_with_a_quirk_trains(quirk, method):
    run = train(quirk(tiny_cnn()), method=method, epochs=4, eps=0.1)
    assert run.history[-1]["val_clean_accuracy"] > 0.9


def test_a_model_with_one_logit_trains():
    run = train(tiny_cnn(classes=1), patterns(200, classes=2))
    assert run.history[-1]["val_robust_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, 'write "8/255"'),
        ({"eps": 128, "norm": "l2"}, 'write "128/255"'),
        ({"eps": None}, "eps must be given"),
        ({"norm": "l3"}, "Unknown norm"),
        ({"method": "nuatwa"}, "Did you mean 'nuat-wa'"),
        ({"model": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"model": tiny_cnn(classes=9)}, "Label 9 .* past the last class"),
        ({"model": tiny_cnn(shape=(1, 8, 8))}, "cannot take images of 3 x 8 x 8"),
        ({"model": tiny_cnn().requires_grad_(False)}, "nothing to train"),
        ({"model": Around(tiny_cnn(), before=torch.round)}, "No gradient reaches"),
        ({"model": Around(tiny_cnn(), before=torch.detach)}, "No gradient reaches"),
        ({"model": tiny_cnn(), "activation": "silu"}, "only to the named networks"),
        ({"data": (DATA[0] * 255, DATA[1])}, "divide them by 255"),
        ({"data": (DATA[0], DATA[1] * 0)}, "same label"),
        ({"data": "cifar.npz"}, "does not exist"),
        ({"val": patterns(10, shape=(3, 9, 9))}, "Resize them"),
        ({"val": 195}, "Cannot hold 195"),
        ({"epochs": 0}, "epochs: .* greater than or equal to 1"),
        ({"minutes": 1}, "only one"),
        ({"lr": float("nan")}, "lr: "),
        ({"augment": "cutout"}, "Unknown augmentation"),
        ({"precision": "float8"}, "Unknown precision"),
        ({"device": "cuda:99"}, "not available"),
        ({"select_on": "test"}, "needs data with a test split"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(**options, out="run")
    assert list(tmp_path.iterdir()) == []


def test_a_batch_of_one_is_refused_only_for_a_model_that_needs_more():
    few = patterns(12)
    assert train(tiny_cnn(), few, batch_size=1, epochs=1, val=2).history
    with pytest.raises(InputError, match="one image at a time"):
        train(nn.Sequential(tiny_cnn(), nn.BatchNorm1d(10)), few, batch_size=1, val=2)
