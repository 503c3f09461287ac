"""`robustbench`: a model that stands alone, AutoAttack's own log, and the entry."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import timm
import torch
from torch import nn
from toys import patterns

import unshaken
from unshaken import InputError, models
from unshaken.deployment import submission
from unshaken.deployment.definition import definition

SHAPE = 3, 32, 32
ALONE = """
import sys, torch
sys.modules["unshaken"] = None
from model import Model
model = Model()
model.load_state_dict(torch.load("model.pt"))
images, logits = torch.load("../expected.pt")
torch.testing.assert_close(model(images), logits)
"""


@pytest.fixture
def run(monkeypatch):
    """A linear model, and an AutoAttack of few steps."""
    usual = pyautoattack.AutoAttack._set_version

    def brief(self, version):
        usual(self, version)
        self.apgd.n_iter = self.apgd_targeted.n_iter = 10
        self.fab.n_iter = self.square.n_queries = 2

    monkeypatch.setattr(pyautoattack.AutoAttack, "_set_version", brief)
    (x_train, y_train), (x_test, y_test) = (patterns(n, shape=SHAPE, seed=n) for n in (200, 20))
    x_test = torch.linspace(0, 0.5, 20).view(-1, 1, 1, 1) * (x_test - 0.5) + 0.5  # some are faint
    np.savez("cifar10.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    Path("net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))"
    )
    options = {"method": "clean", "lr": 0.002, "augment": "none", "epochs": 5, "batch_size": 16}
    unshaken.train("net.py:build", "cifar10.npz", eps="8/255", **options, out="run")
    return "run --model net.py:build"


def test_one_command_writes_the_submission(run, command):
    code, out, _ = command(f"robustbench {run} --name A2027Quick --authors A")
    entry = json.loads(Path("submission/model_info/cifar10/Linf/A2027Quick.json").read_text())
    assert code == 0 and json.loads(out) == entry
    verdict = unshaken.evaluate("run", network="net.py:build")  # exact, as the model is linear
    robust = f"{100 * verdict.robust_accuracy:.2f}"
    assert 0 < verdict.robust_accuracy < verdict.clean_accuracy
    assert entry == {
        **{"link": "", "name": "", "authors": "A", "additional_data": False, "venue": ""},
        **{"number_forward_passes": 1, "dataset": "cifar10", "architecture": "", "eps": "8/255"},
        **{"clean_acc": f"{100 * verdict.clean_accuracy:.2f}", "reported": robust},
        **{"autoattack_acc": robust, "footnote": "Evaluated on 20 test images only."},
    }
    log = Path("submission/autoattack.log").read_text()
    assert "after SQUARE" in log and log.endswith(f"robust accuracy on all images: {robust}%\n")
    images = torch.rand(5, *SHAPE)
    torch.save((images, unshaken.load("run", model="net.py:build")(images)), "expected.pt")
    subprocess.run([sys.executable, "-B", "-c", ALONE], cwd="submission", check=True)
    assert "not empty" in command(f"robustbench {run}")[2]


def test_an_interrupted_submission_continues(run, monkeypatch):
    attacked, attack = [], pyautoattack.AutoAttack.run_standard_evaluation

    def counted(self, images, labels, **options):
        attacked.append(len(labels))
        if len(attacked) == 2:
            raise KeyboardInterrupt
        return attack(self, images, labels, **options)

    monkeypatch.setattr(submission, "CHUNK", 12)
    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", counted)
    with pytest.raises(KeyboardInterrupt):
        unshaken.robustbench("run", "out", network="net.py:build")
    entry = unshaken.robustbench("run", "out", network="net.py:build")
    assert attacked == [12, 8, 8] and entry["autoattack_acc"] == entry["reported"] != "0.00"


def test_what_no_leaderboard_takes_is_refused_before_any_work(run):
    arrays, network = np.load("cifar10.npz"), {"network": "net.py:build"}
    test, seen = ((arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("test", "train"))
    for options, message in [
        ({"eps": "4/255"}, "under Linf 8/255 and L2 0.5 only"),
        ({"data": test}, "give dataset"),
        ({"dataset": "cifar100"}, "100 classes"),
        ({"data": seen, "dataset": "cifar10"}, "Not a test set"),
        ({"name": "../a"}, "name"),
    ]:
        with pytest.raises(InputError, match=message):
            unshaken.robustbench("run", "out", **network, **options)
    assert not Path("out/model.py").exists()


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.head = torch.rand(3, 1, 1), nn.Linear(3, 10)

    def forward(self, x):
        x = (x - self.mean.to(x.device)).clamp(max=torch.inf) * torch.ones(1, device=x.device)
        return {"logits": self.head(x.view(x.shape[0], 3, -1).max(2).values)}


@pytest.mark.parametrize("name", ["quick-resnet-8", "wrn-10-1", "timm:test_vit", None])
def test_a_definition_computes_the_same_logits_and_gradients_on_any_device(name):
    shape = (3, 160, 160) if name == "timm:test_vit" else SHAPE
    others = {"timm:test_vit": partial(timm.create_model, "test_vit"), None: Odd}
    model = others.get(name, partial(models.build, name, shape, 10))().eval()
    source, state = definition(model, torch.zeros(2, *shape), "model.pt")
    Path("model.py").write_text(source)
    (written := runpy.run_path("model.py")["Model"]()).load_state_dict(state)
    images = torch.rand(3, *shape, requires_grad=True)
    ours, theirs = written(images), model(images) if name else model(images)["logits"]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(z[:, 0].sum(), images) for z in (ours, theirs))
    )
    assert written.to("meta")(images[:1].to("meta")).shape == ours[:1].shape
