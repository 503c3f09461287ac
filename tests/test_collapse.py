"""MNIST at eps 0.3, where single-step training really collapses."""

import pytest
import torch
from toys import patterns, same_weights, tiny_cnn

import unshaken
from unshaken.data import open_data
from unshaken.training.parts import watchdog

EPS = 0.3


@pytest.fixture(scope="module")
def mnist(real_data):
    source = open_data(real_data / "mnist.npz")
    splits = source.training().first(6000), source.testing().first(200)
    return [(images.tensor(), images.labels) for images in splits]


def train(method, mnist, **options):
    options |= {
        "eps": EPS,
        "epochs": 5,
        "batch_size": 64,
        "val": 200,
        "augment": "none",
        "progress": False,
    }
    return unshaken.train("small-cnn", mnist[0], method=method, **options)


def robustness(model, mnist):
    return unshaken.evaluate(model, mnist[1], eps=EPS, suite="quick").robust_accuracy


@pytest.mark.parametrize(
    "method",
    ["fbf", "r-fgsm", unshaken.method("fast", watchdog=None)],
    ids=["fbf", "r-fgsm", "no watchdog"],
)
def test_a_collapse_is_named_and_the_best_epoch_is_delivered(method, mnist):
    run = train(method, mnist, out="run")
    print(
        [
            (round(h["train_accuracy"], 2), h["val_clean_accuracy"], h["val_robust_accuracy"])
            for h in run.history
        ]
    )
    assert run.findings[0].startswith("Collapsed")
    assert run.history[-1]["train_accuracy"] > 0.85
    assert robustness(unshaken.load("run", "last"), mnist) < 0.1
    best = max(row["val_robust_accuracy"] for row in run.history)
    assert run.history[run.best_epoch - 1]["val_robust_accuracy"] == best


@pytest.mark.parametrize("early_warning", [True, False])
def test_the_watchdog_saves_the_run(early_warning, mnist):
    run = train(unshaken.method("fast", watchdog={} if early_warning else {"tolerance": 1}), mnist)
    print(
        robustness(run.model, mnist), run.history[-1]["attack_level"], run.history[-1]["rollbacks"]
    )
    assert early_warning or run.history[-1]["rollbacks"] > 0
    assert robustness(run.model, mnist) > 0.7 and run.findings == []


def test_a_rollback_restores_the_weights_of_the_last_sound_audit(monkeypatch):
    shortfalls = iter([0.0, 0.1, 0.4, 0.9])
    monkeypatch.setattr(watchdog, "_shortfall", lambda _: next(shortfalls))
    model, method = tiny_cnn(norm=False), unshaken.method("fast", watchdog={"every": 2})
    trainer, sound = unshaken.Trainer(model, method, eps=0.1, batches=7), tiny_cnn(norm=False)
    for step in range(6):
        if step == 2:
            sound.load_state_dict(model.state_dict())
        trainer.step(*patterns(16))
    assert not same_weights(model, sound)
    with trainer.loss(*patterns(16)), torch.no_grad():
        assert same_weights(model, sound)
    assert (trainer.history[0]["attack_level"], trainer.history[0]["rollbacks"]) == (1, 1)
