"""`evaluate`: its verdict, what it keeps, and whom it trusts."""

import copy
import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import Around, PassCounter, lowest_linear_margins, patterns, same_weights, tiny_cnn

import unshaken
from unshaken import InputError, Threat, attacks
from unshaken.data import image_buffer
from unshaken.evaluation import batching

EPS = 0.1


def evaluate(model, images, labels, **options):
    return unshaken.evaluate(model, (images, labels), **{"eps": EPS, "progress": False} | options)


@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_linear_model_matches_the_closed_form(classes, norm, uneven):
    layer = nn.Linear(2 * 4 * 7, classes).requires_grad_(False)
    images = (torch.rand(200, 2, 4, 7) * 1.6 - 0.3).clamp(0, 1)  # many pixels at the bounds
    if uneven:  # unlikely classes that are easy to reach
        layer.weight *= torch.logspace(0, 1, classes)[:, None]
        layer.bias.copy_(-layer(images.flatten(1)).mean(0) - 3 * layer(images.flatten(1)).std(0))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    labels = model(images).argmax(1)
    size = 0.003 if classes == 1000 else 0.15 if uneven and classes == 2 else 0.015
    threat = Threat(size if norm == "linf" else 8 * size, norm)
    exact = lowest_linear_margins(layer.weight, layer.bias, images, labels, threat)
    result = evaluate(model, images, labels, eps=threat.eps, norm=norm)
    assert 0 < (exact > 0).sum() < 200
    assert result.robust.tolist() == (exact > 0).tolist()


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 1.1)])
def test_the_result_is_consistent_and_every_example_is_real(norm, eps, victim):
    model, images, labels = victim
    labels = labels.index_fill(0, torch.arange(5), 3)
    counter = PassCounter(model := copy.deepcopy(model))
    result = evaluate(model, images, labels, eps=eps, norm=norm)
    assert result.passes == counter.total
    correct = model(images).argmax(1) == labels
    assert torch.equal(model(result.adversarial).argmax(1) == labels, result.robust)
    assert Threat(eps, norm).length(result.adversarial - images).max() <= eps + 1e-6
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    untouched = result.robust | ~correct
    assert torch.equal(result.adversarial[untouched], images[untouched])
    assert result.clean_accuracy == pytest.approx(correct.float().mean().item())
    assert 0.1 < result.robust_accuracy == result.robust.sum().item() / 120 < 0.9
    assert torch.equal(result.margin > 0, result.robust)
    assert [stage is None for stage in result.broken_by] == result.robust.tolist()
    assert [stage == "clean" for stage in result.broken_by] == (~correct).tolist()
    assert all(result.broken_by.count(stage["name"]) == stage["broken"] for stage in result.stages)
    assert result.per_class[3]["robust_accuracy"] == result.robust[labels == 3].double().mean()
    assert result.majority_baseline == (labels == 3).sum().item() / 120
    assert result.findings == []


def test_standard_is_at_least_as_strong_as_every_named_gradient_attack(victim):
    others = evaluate(*victim, suite=["pgd", "gama", attacks.Apgd(targets=9)])
    assert not (evaluate(*victim).robust & ~others.robust).any()


@pytest.mark.parametrize("suite", ["quick", "pgd"])
def test_a_weak_suite_is_labelled(suite, victim):
    assert "upper bound" in evaluate(*victim, suite=suite).findings[0]


def test_with_no_budget_robust_equals_clean(victim):
    model, images, labels = victim
    result = evaluate(model, images, labels.roll(1).where(labels < 3, labels), eps=0)
    assert 0 < result.robust_accuracy == result.clean_accuracy < 1


def test_a_single_image_gets_the_verdict_it_gets_among_others(victim):
    model, images, labels = victim
    together = evaluate(*victim).robust[:8].tolist()
    alone = [evaluate(model, images[i], labels[i]).robust.item() for i in range(8)]
    assert alone == together and len(set(together)) == 2


def test_one_logit_is_two_classes():
    model, (images, _) = tiny_cnn(classes=2).eval(), patterns(60)
    model[4].bias.data -= model(images).mean(0)
    labels = model(images).argmax(1)
    expected = evaluate(model, images, labels, eps=0.01)
    assert 0 < expected.robust_accuracy < 1
    for after in lambda z: z[:, 1] - z[:, 0], lambda z: (z[:, 1:] - z[:, :1]).sigmoid():
        result = evaluate(Around(model, after=after), images, labels, eps=0.01)
        assert torch.equal(result.robust, expected.robust)


def test_evaluation_leaves_no_mark_on_its_caller(victim):
    model, images, labels = victim
    model = Around(copy.deepcopy(model), before=lambda x: x.sub_(0.5).add_(0.5)).train()
    model.model[2].eval()
    before, pixels, state = copy.deepcopy(model), images.clone(), torch.get_rng_state()

    def failing(*_):
        raise KeyError

    evaluate(model, images, labels)
    with pytest.raises(KeyError):
        evaluate(model, images, labels, suite=failing)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert same_weights(model, before) and torch.equal(images, pixels)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_layers_that_change_in_eval_mode_are_put_back(victim):
    class Merging(nn.Identity):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(), torch.ao.quantization.FakeQuantize(), copy.deepcopy(victim[0]))
    before = copy.deepcopy(model)
    evaluate(model, *victim[1:], suite="quick")
    assert not model[0].merged and same_weights(model, before)


def test_a_half_precision_model_is_judged_in_float32(victim):
    model, images, labels = victim
    half = copy.deepcopy(model).bfloat16()
    result = evaluate(half, images, labels)
    assert half[0].weight.dtype == torch.bfloat16
    assert torch.equal(half.float()(result.adversarial).argmax(1) == labels, result.robust)


@pytest.mark.parametrize(
    "cheat", [lambda x: x.roll(1, 0), lambda x: x * torch.nan, lambda x: x + 9]
)
def test_an_attack_that_cheats_gains_nothing(cheat, victim):
    result = evaluate(*victim, eps=0.01, suite=["standard", lambda model, x, y, threat: cheat(x)])
    assert result.robust_accuracy == evaluate(*victim, eps=0.01).robust_accuracy > 0.95
    assert result.findings[0].startswith("Invalid examples")


def test_a_users_attack_is_credited_and_sees_only_survivors(victim):
    seen = []

    def mine(model, images, labels, threat):
        seen.append(len(images))
        return attacks.Apgd(targets=3)(model, images, labels, threat)

    result = evaluate(*victim, suite=[attacks.Pgd(steps=1, step_size=0.02), mine])
    assert seen == [result.stages[-1]["attacked"]] and seen[0] < 121
    assert result.broken_by.count("mine") == result.stages[-1]["broken"] > 0


def test_the_cost_levels_off_with_the_classes():
    def passes(classes):
        patterns = torch.rand(classes, 64).round()
        layer = nn.Linear(64, classes).requires_grad_(False)
        layer.weight.copy_(patterns - 0.5), layer.bias.copy_(-(patterns - 0.5).sum(1) / 2)
        images = (patterns[:20] * 0.8 + 0.1).view(-1, 1, 8, 8)
        result = evaluate(nn.Sequential(nn.Flatten(), layer), images, torch.arange(20), eps=0.25)
        assert result.robust.all()  # every class is within reach, and none can be reached
        return result.passes

    assert passes(5000) < 1.1 * passes(100)


def test_a_quick_search_first_takes_nothing_from_the_standard_one(victim):
    alone, both = (evaluate(*victim, suite=suite) for suite in ("standard", ["quick", "standard"]))
    assert {stage["name"] for stage in both.stages if stage["passes"]} >= {
        stage["name"] for stage in alone.stages if "square" in stage["name"]
    }
    assert torch.equal(alone.robust, both.robust)


def test_a_curve_matches_separate_runs_for_less(victim):
    budgets = [0.06, 0.1, 0.08, 0.12]
    result = evaluate(*victim, eps=budgets)
    separate = [evaluate(*victim, eps=eps) for eps in sorted(budgets)]
    assert result.curve == [{"eps": r.eps, "robust_accuracy": r.robust_accuracy} for r in separate]
    assert (result.eps, result.robust_accuracy) == (0.12, separate[-1].robust_accuracy)
    assert result.passes < sum(each.passes for each in separate)


def test_chunks_and_the_disk_keep_the_input_order(victim, monkeypatch):
    whole = evaluate(*victim, suite="fgsm")
    monkeypatch.setattr(batching, "ON_CPU", replace(batching.ON_CPU, chunk_images=25))
    monkeypatch.setattr(image_buffer, "IN_MEMORY_BYTES", 1000)
    pieces = evaluate(*victim, suite="fgsm")
    assert torch.equal(pieces.adversarial, whole.adversarial)
    assert torch.equal(pieces.gallery["index"], whole.gallery["index"])
    assert pieces.broken_by == whole.broken_by


def test_an_interrupted_evaluation_resumes_and_refuses_any_other(victim, monkeypatch):
    model, images, labels = victim
    monkeypatch.setattr(batching, "ON_CPU", replace(batching.ON_CPU, chunk_images=30))
    calls = []

    def flaky(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return attacks.Pgd(steps=2)(*arguments)

    same = {"model": Around(model), "images": images, "labels": labels, "suite": flaky, "out": "a"}
    with pytest.raises(KeyboardInterrupt):
        evaluate(**same)
    for change, named in [
        ({"model": Around(tiny_cnn())}, "model"),
        ({"model": Around(model, before=lambda x: 1 - x)}, "model"),
        ({"labels": labels.roll(1)}, "data"),
        ({"eps": 0.2}, "budget"),
        ({"norm": "l2"}, "budget"),
        ({"suite": "pgd"}, "suite"),
    ]:
        with pytest.raises(InputError, match=f"unfinished evaluation with another {named}"):
            evaluate(**same | change)
    resumed = evaluate(**same)
    assert len(calls) == 5
    assert torch.equal(resumed.adversarial, evaluate(**same | {"out": None}).adversarial)
    assert np.array_equal(np.load("a/adversarial.npy"), resumed.adversarial)
    assert json.loads(Path("a/evaluation.json").read_text())["robust"] == resumed.robust.tolist()
    with pytest.raises(InputError, match="already holds a verdict"):
        evaluate(**same)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.1)])
def test_pictures_are_checked_after_rounding(norm, eps, victim):
    model, images, labels = victim
    result = evaluate(*victim, eps=eps, norm=norm, out="a", png=True)
    with Path("a/examples.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["index"]) for row in rows] == (~result.robust).nonzero().flatten().tolist()
    for row in rows:
        picture = (
            torch.tensor(np.array(Image.open(f"a/{row['file']}"))).permute(2, 0, 1)[None] / 255
        )
        index = int(row["index"])
        assert Threat(eps, norm).length(picture - images[index]) <= eps + 1e-6
        fools = bool(model(picture).argmax() != labels[index])
        assert (row["fools_model"], "spoilt" in row["file"]) == (str(fools), not fools)


def test_a_picture_that_rounding_spoils_is_marked():
    model = Around(nn.Flatten(), after=lambda x: x - torch.tensor([0, 0.0005]))
    result = evaluate(model, torch.full((1, 1, 1, 2), 100 / 255), [0], eps=0.001, out="a", png=True)
    assert not result.robust.any() and "Rounded examples: 1" in result.findings[-1]
    assert Path("a/examples/000000-spoilt.png").exists()


@pytest.mark.parametrize("classes", [2, 5])
def test_the_reference_package_runs_under_our_checks(classes):
    pytest.importorskip("pyautoattack")
    model, images = tiny_cnn(classes).eval(), patterns(6)[0]
    state = torch.get_rng_state()
    labels = model(images).argmax(1)
    result = evaluate(model, images, labels, eps=0.3, suite="autoattack")
    assert result.broken_by == ["autoattack"] * 6
    assert (model(result.adversarial).argmax(1) != labels).all()
    assert torch.equal(state, torch.get_rng_state())


def test_masking_curves_tell_a_sound_model_from_a_masked_one(victim):
    model, images, labels = victim
    sound = unshaken.masking_curves(model, (images, labels), eps=EPS)
    assert sound.findings == [] and sound.pgd_accuracy[-1] == (0.5, 0)
    assert sound.fgsm_loss[-1][0] == 2 * EPS and sound.fgsm_loss[-1][1] > sound.fgsm_loss[0][1]
    inverted = Around(model, after=lambda z: 2 * z.detach() - z)
    assert len(unshaken.masking_curves(inverted, (images, labels), eps=EPS).findings) >= 2


def test_judging_a_run_on_its_training_images_is_named():
    data = patterns(100)
    unshaken.train("small-cnn", data, eps=0.02, epochs=1, out="run")
    with pytest.raises(InputError, match="Pass test images"):
        unshaken.evaluate("run")
    findings = unshaken.evaluate("run", data, suite="quick").findings
    assert any(finding.startswith("Not a test set") for finding in findings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": None}, "eps must be given"),
        ({"suite": "standrad"}, "Did you mean 'standard'"),
        ({"suite": lambda *_: None}, "must return one image"),
        ({"suite": attacks.Pgd}, "holds the class Pgd"),
        ({"model": nn.LazyLinear(10)}, "lazy layers"),
        ({"limit": 0}, "limit: "),
        ({"png": True}, "Give out"),
        ({"model": tiny_cnn(classes=9)}, "past the last class"),
        ({"model": "resnet18"}, "untrained network"),
        ({"model": "runs/typo"}, "not a run folder"),
        ({"model": Around(tiny_cnn(), after=lambda z: (z.argmax(1),))}, "tuple without scores"),
        ({"model": Around(tiny_cnn(), after=lambda z: z * torch.nan)}, "output is NaN"),
    ],
)
def test_bad_input_is_refused(options, message, victim):
    with pytest.raises(InputError, match=message):
        evaluate(**dict(zip(("model", "images", "labels"), victim, strict=True)) | options)
