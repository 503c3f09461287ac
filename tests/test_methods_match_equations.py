"""The real loop against a naive transcription, in float64, step for step."""

import copy
from itertools import cycle, islice

import pytest
import torch
from naive import METHODS, Naive, NaiveFast
from torch import nn
from torch.testing import assert_close
from toys import patterns, teacher_for, tiny_cnn

import unshaken
from unshaken.methods.presets import PRESETS

EPOCHS, BATCHES, IMAGES = 8, 3, 150
BATCH_SIZE = 66  # more than one group of the nuclear norm, and a short last batch
UNDER_L2 = ["at-te-bs", "mlcat-wp", "nuat", "nuat2-wa", "r-fgsm", "n-fgsm", "trades"]
CASES = [(name, "linf", 0.1) for name in METHODS] + [(name, "l2", 1.0) for name in UNDER_L2]


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


def step_with_the_same_noise(naive, *batch):
    with torch.random.fork_rng(devices=[]):
        return naive.step(*batch)


def match_for(steps, trainer, model, naive):
    """The first steps of a run of any length. `model` is the one that the trainer was given."""
    images, labels = patterns(IMAGES, noise=0.3)
    for index in islice(cycle(torch.arange(IMAGES).split(BATCH_SIZE)), steps):
        batch = images[index].double(), labels[index], index
        expected_loss = step_with_the_same_noise(naive, *batch)
        close(trainer.step(*batch).item(), expected_loss)
        close(model.state_dict(), naive.model.state_dict())
        close(trainer.model.state_dict(), naive.averages.get(0.9998, naive.model).state_dict())


def side_by_side(name, epochs):
    """Under L2, where no sign hides a small change in the attack's gradient."""
    model = tiny_cnn().double()
    naive = Naive(name, copy.deepcopy(model), 1.0, "l2", epochs, BATCHES, IMAGES)
    trainer = unshaken.Trainer(model, name, eps=1.0, norm="l2", epochs=epochs, batches=BATCHES)
    return trainer, model, naive


def test_every_published_preset_has_a_transcription():
    assert set(PRESETS) == {
        *METHODS,
        "fast",
        "union",
        "ibp",
        "gaussian",
    }


@pytest.mark.parametrize(("name", "norm", "eps"), CASES)
def test_attack_loss_weights_and_statistics_match(name, norm, eps, monkeypatch):
    model = tiny_cnn().double()
    teacher = teacher_for(name) and teacher_for(name).double()
    naive = Naive(name, copy.deepcopy(model), eps, norm, EPOCHS, BATCHES, IMAGES, teacher)
    real_step, seen = unshaken.Trainer.step, {}

    def spy(step):
        seen.update(step.images)
        return torch.zeros(())

    def both_steps(trainer, images, labels, index, share):
        expected_loss = step_with_the_same_noise(naive, images, labels, index)
        close(real_step(trainer, images, labels, index, share).item(), expected_loss)
        close(seen.get("adversarial"), naive.adversarial)
        close(seen.get("boundary"), naive.boundary)
        close(trainer.network.module.state_dict(), naive.model.state_dict())
        close(trainer.model.state_dict(), naive.averages.get(0.9998, naive.model).state_dict())

    monkeypatch.setattr(unshaken.Trainer, "step", both_steps)
    run = unshaken.train(
        model,
        patterns(IMAGES, noise=0.3),
        val=patterns(10, seed=1),
        teacher=teacher,
        method=unshaken.method(name).adding(spy),
        eps=eps,
        norm=norm,
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        progress=False,
    )
    assert naive.t == EPOCHS * BATCHES
    if name == "nuat-hybrid":
        assert 0 < naive.two_step_batches < naive.t - 6
        close(run.history[-1]["net_epochs"], EPOCHS + naive.two_step_batches / BATCHES)
    if name.startswith("mlcat"):
        assert naive.shift[0].any()


@pytest.mark.parametrize("name", [name for name in METHODS if name.endswith(("-wa", "hybrid"))])
def test_each_average_has_its_own_decay_in_a_run_too_long_to_cap_it(name):
    trainer, model, naive = side_by_side(name, epochs=100_000)
    for live in model, naive.model:  # far from the averages, which the first steps would not get
        live.load_state_dict(tiny_cnn(seed=1).state_dict())
    match_for(3 * BATCHES, trainer, model, naive)


def test_trades_awp_perturbs_the_weights_from_its_tenth_epoch():
    trainer, model, naive = side_by_side("trades-awp", epochs=200)
    match_for(9 * BATCHES, trainer, model, naive)
    assert naive.shift is None
    match_for(BATCHES, trainer, model, naive)
    assert naive.shift[0].any()


@pytest.mark.parametrize(
    ("norm", "eps", "watchdog", "decisions"),
    [
        ("linf", 0.1, {}, {"go on"}),
        ("linf", 0.25, {"every": 2}, {"go on", "escalate"}),
        ("linf", 0.3, {"every": 4}, {"go on", "escalate", "roll back"}),
        ("l2", 2.0, {"every": 4}, {"go on", "escalate", "roll back"}),
    ],
)
def test_fast_matches_with_its_audits_escalations_and_rollbacks(norm, eps, watchdog, decisions):
    epochs = 16
    hidden = nn.Linear(128, 20), nn.ReLU(), nn.Linear(20, 32), nn.ReLU()  # one wide and one tall
    model = nn.Sequential(*tiny_cnn()[:-1], *hidden, nn.Linear(32, 10)).double()
    naive = NaiveFast(copy.deepcopy(model), eps, norm, epochs, BATCHES, **watchdog)
    method = unshaken.method("fast", watchdog=watchdog)
    trainer = unshaken.Trainer(model, method, eps=eps, norm=norm, epochs=epochs, batches=BATCHES)
    match_for(epochs * BATCHES, trainer, model, naive)
    assert set(naive.audits) == decisions
    assert trainer.history[-1]["attack_level"] == naive.level
    assert trainer.history[-1]["rollbacks"] == naive.audits.count("roll back")
