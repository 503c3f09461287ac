"""`evaluate(radius=True)`: each image's smallest change, and the curve that follows from it."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import Around, lowest_linear_margins

import unshaken
from unshaken import Threat
from unshaken.evaluation import batching
from unshaken.reports.charts import verdict_charts
from unshaken.reports.entries import read_entries


def evaluate(model, images, labels, **options):
    return unshaken.evaluate(model, (images, labels), radius=True, progress=False, **options)


def linear_radii(layer, images, labels, norm):
    """Bisect the closed form of the lowest margin, for all images at once."""
    low, high = torch.zeros(len(labels), 1, 1).double(), torch.full((len(labels), 1, 1), 8.0)
    for _ in range(26):
        threat = Threat(middle := (low + high) / 2, norm)
        broken = lowest_linear_margins(layer.weight, layer.bias, images, labels, threat) < 0
        low, high = (
            low.where(broken[:, None, None], middle),
            middle.where(broken[:, None, None], high),
        )
    return high.flatten().float()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.06), ("linf", 0.6), ("l2", 0.4), ("l2", 3)])
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_a_linear_models_radii_match_the_closed_form(classes, norm, eps):
    layer = nn.Linear(56, classes).requires_grad_(False)
    layer.weight *= torch.logspace(0, 0.5, classes)[:, None]
    images = (torch.rand(50, 2, 4, 7) * 1.6 - 0.3).clamp(0, 1)  # many pixels at the bounds
    layer.bias.copy_(-layer(images.flatten(1)).mean(0))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    exact = linear_radii(layer, images, labels := model(images).argmax(1), norm)
    result = evaluate(model, images, labels, eps=eps, norm=norm)
    assert torch.equal(result.radius.isinf(), exact > eps)
    ratios = (result.radius / exact)[exact <= eps]
    assert 0.999 < ratios.min() <= ratios.max() < 1.02
    assert result.passes < 200 * result.count


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.1)])
def test_every_radius_comes_with_its_example(norm, eps, victim):
    model, images, labels = victim
    result = evaluate(*victim, eps=eps, norm=norm)
    plain = unshaken.evaluate(model, (images, labels), eps=eps, norm=norm)
    assert plain.radius is None and torch.equal(result.robust, plain.robust)
    assert torch.equal(result.radius == 0, result.predictions != labels)
    assert torch.equal(result.radius.isinf(), result.robust)
    lengths = Threat(eps, norm).length(result.adversarial - images)
    assert torch.allclose(lengths, result.radius.nan_to_num(posinf=0), atol=1e-6)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    predictions = model(result.adversarial).argmax(1)
    assert torch.equal(predictions, result.adversarial_predictions)
    assert torch.equal(predictions == labels, result.robust)


def test_the_curve_matches_separate_verdicts(victim, monkeypatch):
    monkeypatch.setattr(batching, "BY_DEVICE", {"cpu": replace(batching.ON_CPU, chunk_images=70)})
    result = evaluate(*victim, eps=0.12)
    assert len(result.curve) == 32 and result.curve[-1]["robust_accuracy"] == result.robust_accuracy
    for point in result.curve[7::8]:
        separate = unshaken.evaluate(victim[0], victim[1:], eps=point["eps"])
        assert point["robust_accuracy"] == int((result.radius > point["eps"]).sum()) / 120
        assert separate.robust[result.radius > 1.005 * point["eps"]].all()
        assert not separate.robust[result.radius < 0.995 * point["eps"]].any()
    several = evaluate(*victim, eps=[0.06, 0.12])
    assert several.curve == [result.curve[15], result.curve[31]]


def test_with_nothing_to_shrink(victim):
    for eps in 0, 1e-6:
        result = evaluate(*victim[:2], victim[2].clamp_max(8), eps=eps)
        assert set(result.radius.tolist()) == {0, math.inf}
        assert result.curve[-1]["robust_accuracy"] == result.clean_accuracy


def test_a_model_without_gradients_gets_radii_too(victim):
    model, images, labels = victim[0], victim[1][:6], victim[2][:6]
    opaque = Around(model, after=lambda logits: torch.from_numpy(logits.detach().numpy()))
    ours, exact = (evaluate(each, images, labels, eps=0.3).radius for each in (opaque, model))
    assert torch.allclose(ours, exact, rtol=0.1)


def test_radii_reach_the_files_the_pictures_and_the_report(command, npz):
    unshaken.train("small-cnn", npz, eps=0.05, epochs=2, out="run", progress=False)
    code, out, _ = command("eval run --eps 0.3 --radius --png --out audit --json")
    verdict = json.loads(out, parse_constant=pytest.fail)
    assert (
        not code
        and verdict["radius"] == json.loads(Path("audit/evaluation.json").read_text())["radius"]
    )
    assert [radius is None for radius in verdict["radius"]] == verdict["robust"]
    rows = list(csv.DictReader(Path("audit/examples.csv").read_text().splitlines()))
    assert len(rows) > 10 and not any("spoilt" in row["file"] for row in rows)
    ((line,),) = (chart.lines for chart in verdict_charts(read_entries([Path("audit")])))
    assert (line.y[0], line.y[-1]) == pytest.approx(
        (verdict["clean_accuracy"], verdict["robust_accuracy"])
    )
    assert len(set(line.y)) > 10 and line.y == sorted(line.y, reverse=True)


def test_nan_logits_count_as_wrong(victim):
    images, labels = victim[1][victim[2] == 0][:1], torch.tensor([0])
    limit = victim[0](images)[0, 0].item() - 0.5
    model = Around(victim[0], after=lambda z: z + torch.where(z[:, :1] < limit, math.nan, 0))
    result = evaluate(model, images, labels, eps=0.1)
    assert 0 < result.radius < 0.05 and model(result.adversarial).isnan().all()
