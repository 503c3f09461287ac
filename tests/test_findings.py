"""A finding has a code, evidence beyond chance and advice that fits, and may void a figure."""

import copy
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import Around, codes, patterns, tiny_cnn

import unshaken
from unshaken.findings import finding
from unshaken.training.best_epoch import Best
from unshaken.training.findings import shows_collapse, training_findings

# The class is the first pixel's side of one half.
NETWORK = """
import torch
from torch import nn
def build(bias=-0.5):
    net = nn.Linear(4, 1)
    net.weight.data, net.bias.data = torch.eye(4)[:1], torch.tensor([bias])
    return nn.Sequential(nn.Flatten(), net).eval()
def constant():
    return build(-9.0)
"""


def test_a_finding_is_a_string_that_keeps_its_code():
    original = finding("at-chance", "look.")
    for each in pickle.loads(pickle.dumps(original)), copy.deepcopy(original):
        assert (each, each.code) == ("At chance: look.", "at-chance")
    assert json.dumps([original]) == '["At chance: look."]'


@pytest.fixture
def gate(command):
    """Class 0 has 90 images, all robust. Class 1 has 10: 8 are right, and 4 of them robust."""
    Path("net.py").write_text(NETWORK)
    images = np.zeros((100, 1, 2, 2), "float32")
    images[90:, 0, 0, 0] = [1] * 4 + [0.55] * 4 + [0] * 2
    np.savez("d.npz", x=images, y=[0] * 90 + [1] * 10)

    def run(flags, model="build"):
        code, _, err = command(f"eval net.py:{model} --data d.npz --eps 0.1 {flags}")
        return code, err

    return run


@pytest.mark.parametrize(
    ("flag", "value"),
    [("require", 0.94), ("require-clean", 0.98), ("require-class", 0.4), ("require-lower", 0.8752)],
)
def test_each_floor_holds_up_to_its_figure(flag, value, gate):
    assert gate(f"--{flag} {value}")[0] == 0
    code, err = gate(f"--{flag} {value + 0.001}")
    assert code == 3 and "below the required" in err


@pytest.mark.parametrize(
    ("flags", "model", "reason"),
    [
        ("--require 0.5", "constant", "Constant predictions"),
        ("--require-clean 0.5", "constant", "Constant predictions"),
        ("--require 0.5 --limit 5", "constant", "the same class"),
        ("--require 0.5 --attack fgsm", "build", "Loose upper bound"),
        ("--require-class 0.3 --limit 3", "build", "not tested"),
    ],
)
def test_a_void_figure_meets_no_floor(flags, model, reason, gate):
    code, err = gate(flags, model)
    assert code == 3 and reason in err


def test_training_images_meet_no_floor():
    data = patterns(90, 3)
    model = unshaken.train(tiny_cnn(3), data, eps=0.01, batch_size=9, progress=False).model
    assert unshaken.evaluate(model, patterns(90, 3, seed=1), eps=0.01).unmet(robust=0.9) == []
    (reason,) = unshaken.evaluate(model, data, eps=0.01).unmet(robust=0.9)
    assert "Not a test set" in reason


@pytest.mark.parametrize(
    ("right", "count", "found"), [(19, 30, False), (4, 8, False), (50, 100, True)]
)
def test_chance_level_needs_enough_images(right, count, found):
    answers = torch.arange(count) % 2
    labels = torch.where(torch.arange(count) < right, answers, 1 - answers)
    images = nn.functional.one_hot(answers).float().view(-1, 1, 1, 2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False)).eval()
    model[1].weight.data = torch.eye(2)
    assert ("at-chance" in codes(unshaken.evaluate(model, (images, labels), eps=0))) == found


def plan_for(method, images=24):
    config, splits = SimpleNamespace(select_on="val"), SimpleNamespace(rows={})
    method = unshaken.method(method)
    return SimpleNamespace(method=method, validation=range(images), config=config, splits=splits)


@pytest.mark.parametrize(
    ("before", "after", "images", "found"),
    [(8, 3, 24, False), (20, 2, 24, True), (330, 125, 1000, True), (330, 250, 1000, False)],
)
def test_a_collapse_needs_a_fall_beyond_chance(before, after, images, found):
    best, row = (
        {"val_robust_accuracy": n / images, "train_accuracy": 0.4, "val_clean_accuracy": 0.9}
        for n in (before, after)
    )
    assert shows_collapse(row, best, plan_for("fast", images)) == found


@pytest.mark.parametrize(
    ("method", "advice"), [("fbf", "watchdog"), ("fast", "Lower"), ("at", "Lower")]
)
def test_the_advice_on_a_collapse_fits_the_method(method, advice):
    (found,) = training_findings(plan_for(method), 5, Best(2, (True, 0.5)), 4, False)
    assert advice in found and ("fast" in found) == (method == "fbf")


@pytest.mark.parametrize(("hits", "found"), [(2, True), (20, False)])
def test_chance_level_follows_the_classes_shares(hits, found):
    """A tenth of the images are of class 1. The model says so of 20, of which `hits` are right."""
    labels, answers = (torch.arange(400) < 40).long(), torch.zeros(400)
    answers[40 - hits : 60 - hits] = 1
    model = Around(nn.Flatten(), after=lambda x: torch.stack([1 - x[:, 0], x[:, 0]], 1))
    images = answers.view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    assert ("at-chance" in codes(unshaken.evaluate(model, (images, labels), eps=0))) == found
