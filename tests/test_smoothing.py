"""A smoothed linear classifier is that classifier itself, so its true radii are known."""

import json
import math

import pytest
import torch
from torch import nn
from toys import patterns, save_folder, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.statistics import lowest_probability

SIGMA = EPS = 0.25


@pytest.mark.parametrize(("wins", "count"), [(1, 5), (30, 40), (40, 40), (700, 1000)])
def test_the_lower_bound_leaves_the_stated_risk(wins, count):
    p = lowest_probability(wins, count, 0.001)
    tail = sum(math.comb(count, k) * p**k * (1 - p) ** (count - k) for k in range(wins, count + 1))
    assert tail == pytest.approx(0.001, rel=1e-5) and tail <= 0.001


@pytest.fixture
def halves():
    """The model asks whether the four pixels' mean is above a half."""
    linear = nn.Linear(4, 1)
    linear.weight.data.fill_(0.5), linear.bias.data.fill_(-1)
    levels = torch.linspace(0.01, 0.99, 50)
    images = levels.view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    return nn.Sequential(nn.Flatten(), linear).eval(), images, levels > 0.5, (2 * levels - 1).abs()


def test_radii_are_below_the_true_ones_and_reach_the_budget_where_those_do(halves):
    model, images, labels, truth = halves
    result = unshaken.evaluate(model, (images, labels), eps=EPS, norm="l2", smoothing=SIGMA)
    assert (result.smoothed_radius < truth).all()
    assert torch.equal(result.smoothed_radius > EPS, truth > EPS)
    assert result.smoothed["certified_accuracy"] == (truth > EPS).double().mean()
    answered = result.smoothed_predictions >= 0
    assert torch.equal(result.smoothed_predictions[answered], labels[answered].long())
    assert result.smoothed["abstained"] == (~answered).double().mean() > 0
    assert result.certified is None and "smoothed classifier" in str(result)


def test_the_smoothed_classifier_predicts_or_abstains(halves):
    pixels = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]]).view(3, 1, 2, 2)
    save_folder("pictures", pixels.float(), torch.zeros(3).long())
    found = unshaken.predict(halves[0], "pictures", smoothing=SIGMA)
    assert [each.name for each in found] == ["0", "(abstains)", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps": 0.1}, "only under norm l2"), ({"eps": 1, "norm": "l2"}, "most")],
)
def test_what_smoothing_cannot_certify_is_refused(options, message, halves):
    with pytest.raises(InputError, match=message):
        unshaken.evaluate(halves[0], halves[1:3], smoothing=0.1, **options)


def test_gaussian_trains_on_unclipped_noise_of_the_budgets_deviation():
    seen, (images, labels) = [], patterns(200)
    method = unshaken.method("gaussian").adding(
        lambda step: seen.append(step.images["adversarial"]) or torch.zeros(())
    )
    unshaken.Trainer(tiny_cnn(), method, eps=0.5, norm="l2", batches=1).step(images, labels)
    assert (seen[0] - images).std() == pytest.approx(0.5, rel=0.02) and seen[0].min() < -1
    with pytest.raises(InputError, match="needs the norm l2"):
        unshaken.Trainer(tiny_cnn(), "gaussian", eps=0.1, batches=1)


def test_the_command_certifies_what_it_trained_with_noise(command, npz):
    line = "train --data toy.npz --method gaussian --norm l2 --eps 0.25 --json --out run"
    code, out, _ = command(line)
    assert code == 0 and json.loads(out)["smoothed"]["certified_accuracy"] > 0.9
