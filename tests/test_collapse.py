"""MNIST at eps 0.3, where single-step training really collapses."""

import copy

import pytest
import torch
from torch import nn
from toys import patterns, same_weights, tiny_cnn

import unshaken
from unshaken.data import open_data
from unshaken.methods.parts import watchdog

EPS = 0.3


@pytest.fixture(scope="module")
def mnist(real_data):
    source = open_data(real_data / "mnist.npz")
    splits = source.training().limited(12_000), source.testing().limited(200)
    return [(images.tensor(), images.labels) for images in splits]


def train(method, mnist, **options):
    convolutions = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)]
    options |= {"eps": EPS, "epochs": 6, "val": 200, "precision": "float32", "progress": False}
    return unshaken.train(nn.Sequential(*convolutions, *head), mnist[0], method=method, **options)


def robustness(model, mnist):
    return unshaken.evaluate(model, mnist[1], eps=EPS, suite="quick").robust_accuracy


UNGUARDED = {
    "fbf": unshaken.method("fbf", optimiser={"kind": "adam"}, lr=0.005, batch_size=100),
    "fast without its watchdog": unshaken.method("fast", watchdog=None),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_a_collapse_is_named_and_the_best_epoch_is_delivered(name, mnist):
    run = train(UNGUARDED[name], mnist, out="run")
    assert run.findings[0].startswith("Collapsed")
    assert run.history[-1]["train_accuracy"] > 0.7
    assert robustness(unshaken.load("run", "last", model=run.model), mnist) < 0.2
    best = max(row["val_robust_accuracy"] for row in run.history)
    assert run.history[run.best_epoch - 1]["val_robust_accuracy"] >= best - 0.02


def test_the_watchdog_prevents_it(mnist):
    run = train("fast", mnist)
    assert robustness(run.model, mnist) > 0.55 and run.findings == []


def test_a_collapse_under_way_is_rolled_back(mnist):
    late = unshaken.method("fast", watchdog={"tolerance": 1})  # acts on nothing short of a collapse
    run = unshaken.train("small-cnn", mnist[0], method=late, eps=EPS, epochs=3, batch_size=64)
    assert run.history[-1]["rollbacks"] > 0 and robustness(run.model, mnist) > 0.55


def test_a_rollback_restores_the_weights_of_the_last_sound_audit(monkeypatch):
    shortfalls = iter(torch.tensor([0.0, 0.1, 0.4, 0.9]))
    monkeypatch.setattr(watchdog, "audit", lambda _: next(shortfalls))
    model, method = tiny_cnn(norm=False), unshaken.method("fast", watchdog={"every": 2})
    trainer, sound = unshaken.Trainer(model, method, eps=0.1, batches=7), tiny_cnn(norm=False)
    for step in range(6):
        trainer.step(*patterns(16))
        if step == 2:
            sound.load_state_dict(model.state_dict())
    assert not same_weights(model, sound)
    trainer.step(*patterns(16))
    assert same_weights(model, sound)
    assert not any(m.any() for state in trainer.optimiser.state.values() for m in state.values())
    assert (trainer.history[0]["attack_level"], trainer.history[0]["rollbacks"]) == (1, 1)


def test_a_rollback_takes_the_collapsed_steps_out_of_the_average(monkeypatch):
    shortfalls = iter(torch.tensor([0.0, 0.1, 0.9]))
    monkeypatch.setattr(watchdog, "audit", lambda _: next(shortfalls))
    method = unshaken.method("fast", watchdog={"every": 2}, averaging={"decay": 0.5})
    trainer = unshaken.Trainer(tiny_cnn(), method, eps=0.1, batches=50)
    averages = []
    for _ in range(5):
        trainer.step(*patterns(16))
        averages.append(copy.deepcopy(trainer.model))
    assert same_weights(averages[4], averages[2]) and not same_weights(averages[3], averages[2])
