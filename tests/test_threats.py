"""L1, unions of threats, a target class, and changes that no attacker chose."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toys import lowest_linear_margins, patterns, tiny_cnn

import unshaken
from unshaken import InputError, Threat, attacks, losses

THREATS = ["linf:0.025", "l2:0.14", "l1:0.4"]


@pytest.fixture
def linear():
    layer, images = nn.Linear(48, 5), torch.rand(300, 3, 4, 4).mul(1.4).sub(0.2).clamp(0, 1)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, images, model(images).argmax(1)


def truly_robust(linear, threat):
    model, images, labels = linear
    return lowest_linear_margins(model[1].weight, model[1].bias, images, labels, threat) > 0


def test_the_l1_projection_is_the_nearest_point_of_the_ball_and_the_box():
    images = torch.rand(20, 2, 3, 3).double()
    region, points = Threat(1.5, "l1").around(images), images + torch.randn_like(images)
    projected = region.project(points)
    assert region.threat.length(projected - images).max() <= 1.5 + 1e-12
    assert projected.min() >= 0 and projected.max() <= 1
    # It is the nearest if no point of the region lies further towards the original one.
    away = points - projected
    assert ((region.vertex(away) - projected) * away).sum((1, 2, 3)).max() < 1e-5
    assert_close(region.project(projected), projected)


@pytest.mark.parametrize("eps", [0.3, 1.5])
def test_the_l1_verdict_on_a_linear_model_is_exact(eps, linear):
    result = unshaken.evaluate(linear[0], linear[1:], eps=eps, norm="l1")
    assert torch.equal(result.robust, truth := truly_robust(linear, Threat(eps, "l1")))
    assert 5 < truth.sum() < 290


def test_l1_radii_are_those_of_the_closed_form(linear):
    radius = unshaken.evaluate(linear[0], linear[1:], eps=8, norm="l1", radius=True).radius
    for eps in 0.3, 1.0:
        assert not ((radius > 1.02 * eps) & ~truly_robust(linear, Threat(eps, "l1"))).any()


@pytest.mark.parametrize("name", sorted(attacks.ATTACKS.keys() - {"transfer"}))
def test_every_attack_lowers_the_margin_within_an_l1_budget(name, victim):
    model, images, labels = victim[0], victim[1][:16], victim[2][:16]
    options = {} if name == "fgsm" else {"steps": 10}
    found = unshaken.attack(model, images, labels, name, eps=3, norm="l1", **options)
    assert (found - images).abs().sum((1, 2, 3)).max() < 3.0001
    before, after = (losses.margin(model(x), labels).sum() for x in (images, found))
    assert after < before


def test_a_union_leaves_the_images_that_survive_each_threat(linear):
    model, images, labels = linear
    threats = [*map(Threat.from_text, THREATS)]
    truths = torch.stack([truly_robust(linear, threat) for threat in threats])
    result = unshaken.evaluate(model, (images, labels), threats=THREATS, certify=True, out="out")
    assert torch.equal(result.robust, truths.all(0)) and result.robust.sum() < truths.sum(1).min()
    assert [row["robust_accuracy"] for row in result.threats] == truths.double().mean(1).tolist()
    assert not (result.certified & ~result.robust).any() and result.certified_accuracy > 0.2
    assert torch.equal(model(result.adversarial).argmax(1) == labels, result.robust)
    for name, change in zip(result.broken_by, result.adversarial - images, strict=True):
        within = (t.length(change[None]) < t.eps + 1e-5 for t in threats if str(t) in str(name))
        assert name is None or next(within)
    assert "Linf 0.025 and L2 0.14 and L1 0.4" in unshaken.report("out").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threats": THREATS, "eps": 0.1}, "takes the place of eps"),
        ({"threats": ["0.1"]}, "NORM:EPS"),
        ({"threats": THREATS, "radius": True}, "for one threat"),
        ({"eps": 0.1, "target": 5}, "classes are 0 to 4"),
        ({"eps": 0.1, "target": "cat"}, "have no names"),
    ],
)
def test_a_mistaken_request_is_refused(options, message, linear):
    with pytest.raises(InputError, match=message):
        unshaken.evaluate(linear[0], linear[1:], **options)


def test_training_for_a_union_uses_every_threat():
    sizes = []

    def spy(step):
        change = step.images["adversarial"] - step.images["clean"]
        sizes.append((step.threat.norm, float(step.threat.length(change).max())))
        return torch.zeros(())

    method = unshaken.method("union").adding(spy)
    unshaken.train(
        tiny_cnn(), patterns(200), method=method, threats=THREATS, batch_size=8, epochs=1
    )
    for threat in map(Threat.from_text, THREATS):
        reached = max(size for norm, size in sizes if norm == threat.norm)
        assert reached == pytest.approx(1.1 * threat.eps, rel=1e-3)


def test_a_run_is_judged_by_the_union_that_it_trained_for(command, npz):
    line = "train --data toy.npz --method union --threats linf:0.02 --threats l1:1 --epochs 1"
    code, out, _ = command(f"{line} --out run --json")
    assert code == 0 and [row["norm"] for row in json.loads(out)["threats"]] == ["linf", "l1"]
    assert len(unshaken.evaluate("run", eps=0.01).threats) == 1
    assert command("train --config run/config.yaml --eps 0.01 --out other")[0] == 0
    assert "threats: []" in Path("other/config.yaml").read_text()


def test_a_targeted_verdict_counts_only_the_target():
    """The logits are the first three pixels, so the target must pass both others."""
    images = 0.2 + 0.6 * torch.rand(300, 1, 1, 3)
    labels, model = images.flatten(1).argmax(1), nn.Flatten()
    result = unshaken.evaluate(model, (images, labels), eps=0.1, target=2, certify=True)
    others = images.flatten(1)[labels != 2]
    assert torch.equal(result.robust, others[:, :2].amax(1) - others[:, 2] > 0.2)
    assert torch.equal(result.certified, result.robust) and "towards class 2" in str(result)
    assert (model(result.adversarial[~result.robust]).argmax(1) == 2).all()
    assert result.data["indices"] == (labels != 2).nonzero().squeeze(1).tolist()


@pytest.mark.parametrize("name", ["pgd", "apgd", "square", "transfer"])
def test_an_attack_reaches_the_class_that_it_is_given(name, victim):
    model, images, labels = victim[0], victim[1][:20], victim[2][:20]
    options = {"source": model, "steps": 20} if name == "transfer" else {}
    found = unshaken.attack(model, images, labels, name, eps=0.5, target=3, **options)
    assert (model(found).argmax(1) == 3).all()


def test_corruptions_and_calibration_have_their_closed_forms():
    """The model says 1 for a mean above 0.3, always with a probability of 0.9."""

    def model(images):
        return 2.1972246 * (images.mean((1, 2, 3)) - 0.3).mul(1e4).clamp(-1, 1)

    levels = torch.tensor([0.1, 0.22, 0.35, 0.5, 0.9]).repeat(2)
    images, labels = levels.view(-1, 1, 1, 1).expand(-1, 3, 16, 16), (levels > 0.3).long()
    result = unshaken.evaluate(model, (images, labels), eps=0, corruptions=True, out="out")
    found = {(row["name"], row["strength"]): row["accuracy"] for row in result.corruptions}
    assert [found["darker", factor] for factor in (0.75, 0.5, 0.25)] == [0.8, 0.6, 0.4]
    assert [found["brighter", factor] for factor in (1.25, 1.5, 2)] == [1, 0.8, 0.8]
    assert {found[key] for key in found if key[0] not in ("darker", "brighter")} == {1}
    assert result.calibration_error == pytest.approx(0.1, abs=1e-5)
    assert "Under everyday changes" in unshaken.report("out").read_text()
