"""The real loop against a naive transcription, in float64, step for step."""

import copy

import pytest
import torch
from naive import METHODS, Naive
from torch.testing import assert_close
from toys import patterns, tiny_cnn

import unshaken
from unshaken.training.presets import PRESETS

EPOCHS, BATCHES, IMAGES = 8, 3, 150
BATCH_SIZE = 66  # more than one group of the nuclear norm, and a short last batch
UNDER_L2 = ["at-te-bs", "mlcat-wp", "nuat", "nuat2-wa", "r-fgsm", "n-fgsm", "trades"]
CASES = [(name, "linf", 0.1) for name in METHODS] + [(name, "l2", 1.0) for name in UNDER_L2]


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


def test_every_published_preset_has_a_transcription():
    assert set(PRESETS) == {*METHODS, "fast"}


@pytest.mark.parametrize(("name", "norm", "eps"), CASES)
def test_attack_loss_weights_and_statistics_match(name, norm, eps, monkeypatch):
    model = tiny_cnn().double()
    naive = Naive(name, copy.deepcopy(model), eps, norm, EPOCHS, BATCHES, IMAGES)
    real_step, seen = unshaken.Trainer.step, {}

    def spy(step):
        seen.update(step.images)
        return torch.zeros(())

    def both_steps(trainer, images, labels, index, share):
        noise = torch.get_rng_state()
        expected_loss = naive.step(images, labels, index)
        torch.set_rng_state(noise)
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
