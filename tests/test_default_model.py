"""The quick networks, the choice among them, and the recognition of a pretrained model."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from toys import patterns, same_weights, tiny_cnn

import unshaken
from unshaken import models
from unshaken.config import Config
from unshaken.methods.parts import Selection
from unshaken.models.pretrained import looks_trained
from unshaken.runs import RunFolder
from unshaken.runtime import Network, Runtime
from unshaken.training import sizing
from unshaken.training.best_epoch import Best
from unshaken.training.validation import Score

SHAPE, NAMES = (3, 32, 32), [size.name for size in sizing.SIZES]
CPU = Runtime(torch.device("cpu"))


@pytest.fixture
def speed(monkeypatch):
    """Makes a machine that does a set number of operations a second."""

    def seconds(name, shape, classes, *_):
        with torch.random.fork_rng([]), FlopCounterMode(display=False) as counter:
            models.build(name, shape, classes).eval()(torch.zeros(1, *shape))
        return counter.get_total_flops() / machine["speed"]

    monkeypatch.setattr(sizing, "pass_seconds", seconds)
    return (machine := {"speed": 2e11})


def rank(images=50_000, processes=1, **settings):
    job, config = sizing.Job(SHAPE, 10, images, images), Config(**settings)
    method = unshaken.method("fast", epochs=config.epochs or 10)
    return NAMES.index(sizing.usual_model(job, config, method, torch.device("cpu"), processes))


@pytest.mark.parametrize("shape", [(1, 28, 28), SHAPE, (3, 224, 224), (2, 5, 90), (1, 2, 2)])
def test_a_quick_network_takes_any_shape(shape):
    model = models.build("quick-resnet-8", shape, 7)
    assert model(torch.rand(2, *shape)).shape == (2, 7)
    assert {nn.SiLU, nn.ReLU} & {*map(type, model.modules())} == {nn.SiLU}


def test_more_time_speed_processes_or_images_give_a_larger_network(speed):
    by_time = [rank(minutes=minutes) for minutes in (0.1, 1, 5, 12, 40, 120, 1000)]
    assert by_time == sorted(by_time) and (by_time[0], by_time[-1]) == (0, len(NAMES) - 1)
    assert rank(3000, minutes=1000) < by_time[-1]
    assert rank(minutes=12, processes=10) == by_time[-2]
    speed["speed"] *= 10
    assert rank(minutes=12) == by_time[-2]


def test_a_number_of_epochs_gives_the_same_network_on_every_cpu(monkeypatch):
    monkeypatch.delattr(sizing, "pass_seconds")
    assert rank(9000) == 0 < rank() <= rank(epochs=1000) < sizing.WITHOUT_MINUTES


def test_the_choice_is_printed_saved_and_kept_by_a_run_that_goes_on(speed, capsys):
    def stop(_):
        raise KeyboardInterrupt

    options = {"data": patterns(1300), "eps": 0.05, "minutes": 0.1, "out": "run"}
    speed["speed"] = 1e15
    with pytest.raises(KeyboardInterrupt):
        unshaken.train(**options, callbacks=stop)
    assert f"Chose {NAMES[1]}" in capsys.readouterr().err
    speed["speed"] = 1
    assert unshaken.train(**options).config.model == NAMES[1]
    assert unshaken.train(**options | {"out": None, "minutes": 0.01}).config.model == NAMES[0]


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small", "swin_t"])
def test_a_new_network_does_not_look_trained_even_after_a_pass(name):
    model = torchvision.models.get_model(name)
    model(torch.rand(2, 3, 64, 64))
    assert not looks_trained(model)


@pytest.mark.parametrize("norm", [True, False])
def test_a_trained_body_under_a_new_head_looks_trained(norm):
    model = tiny_cnn(norm=norm) if norm else models.build("m-lenet-x0.25", (3, 8, 8), 10)
    options = {"method": unshaken.method("clean", optimiser={"kind": "adam"}), "lr": 0.003}
    run = unshaken.train(model, patterns(600), eps=0.01, epochs=20, **options)
    run.model[-1].reset_parameters()
    assert not run.config.fine_tune and looks_trained(run.model)


def test_own_weights_get_the_fine_tuning_defaults_unless_the_user_objects(victim, command, npz):
    options = {"eps": 0.05, "epochs": 1}
    torch.save(victim[0].state_dict(), "own.pt")
    tuned = unshaken.train(victim[0], npz, **options)
    from_file = unshaken.train(tiny_cnn(), npz, weights="own.pt", **options)
    assert tuned.config.fine_tune and same_weights(from_file.model, tuned.model)
    assert tuned.config.batch_size == 16 and tuned.config.lr < 0.01
    plain = unshaken.train(victim[0], npz, fine_tune=False, **options).config
    assert (plain.batch_size, plain.lr) == (128, 0.01)
    line = "train --data toy.npz --eps 0.05 --epochs 1 --suite quick"
    assert "fine-tuned" in command(f"{line} --model small-cnn --fine-tune --out a")[2]
    assert "fine-tuned" in command(f"{line} --model a --out b")[2]
    assert "fine-tuned" not in command(f"{line} --model a --no-fine-tune --out c")[2]
    again = "train --suite quick --config {}/config.yaml --out {}".format
    command(f"{again('c', 'd')} --fine-tune"), command(f"{again('b', 'e')} --no-fine-tune")
    configs = {name: RunFolder(name).config() for name in "bcde"}
    assert configs["d"] == configs["b"] != configs["c"] == configs["e"]
    assert unshaken.train(None, npz, weights="b/best.safetensors", **options).config.fine_tune


def test_fine_tuning_leaves_a_frozen_head_alone(victim):
    model = copy.deepcopy(victim[0])
    model[-1].reset_parameters()
    model[-1].requires_grad_(False)
    run = unshaken.train(model, patterns(100), eps=0.05, epochs=1)
    assert run.config.fine_tune and same_weights(run.model[-1], model[-1])


def test_training_for_interval_bounds_keeps_the_shallow_network(speed):
    job, config = sizing.Job(SHAPE, 10, 50_000, 50_000), Config(minutes=60)
    chosen = (
        sizing.usual_model(job, config, unshaken.method(name), torch.device("cpu"))
        for name in ("ibp", "fast")
    )
    assert [name == "small-cnn" for name in chosen] == [True, False]


def test_fine_tuning_seldom_delivers_an_earlier_epoch_for_its_luck(victim):
    """Twelve equally good epochs each score a binomial draw on the 24 validation images."""
    run = unshaken.train(victim[0], patterns(64), val=patterns(24, seed=1), eps=0.05, epochs=1)
    selection, network = Selection(**run.config.parts["selection"]), Network(nn.Identity(), CPU)
    kept = []
    for scores in (torch.rand(200, 12, 24) < 0.6).float().mean(2).tolist():
        best = Best()
        for epoch, robust in enumerate(scores, 1):
            best.consider(epoch, Score(0.8, robust, False), network, selection)
        kept.append(best.epoch)
    assert sum(epoch >= 11 for epoch in kept) > 0.75 * len(kept)


@pytest.mark.parametrize(
    ("norm", "size", "lr"), [(True, 0.05, 0.004), (False, 0.05, 0.0005), (True, 1.0, 0.01)]
)
def test_the_fine_tuning_rate_follows_the_size_of_the_weights(norm, size, lr):
    images, labels = patterns(32)
    stem = [nn.Conv2d(images.shape[1], 4, 3), *[nn.BatchNorm2d(4)] * norm, nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*stem, nn.Flatten(), nn.Linear(4, int(labels.max()) + 1))
    for layer in model[0], model[-1]:
        layer.weight.data = size * layer.weight.data.sign()
    assert (
        unshaken.train(model, (images, labels), eps=0.05, epochs=1, fine_tune=True).config.lr == lr
    )


def test_a_fine_tuning_run_resumes_with_the_defaults_that_it_began_with(monkeypatch):
    def stop(epoch):
        raise KeyboardInterrupt

    data, method = patterns(64), unshaken.method("fast", calibrate=False)
    options = {"eps": 0.05, "epochs": 2, "fine_tune": True, "progress": False}
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr("unshaken.training.fine_tuning.WARMUP", 0.3)
        unshaken.train("small-cnn", data, method=method, callbacks=stop, out="run", **options)
    run = unshaken.resume("run", data=data, method=method, progress=False)
    assert len(run.history) == 2 and run.config.parts["warmup"] == 0.3
