"""The standard suite against AutoAttack's recorded verdicts on published models."""

import pytest
import torch
from torch import nn
from toys import Around, PassCounter

import unshaken

# For each case: the most images that may survive, and the least saving in passes.
ORDINARY = {
    "cifar10-resnet20": (346, 150),
    "cifar10-resnet": (612, 150),
    "cifar10-pgd": (500, 150),
    "cifar10-certified": (199, 150),
    "cifar10-l2": (233, 150),
}
ROUGH = {"mnist-pgd": (706, 50), "mnist-single-step": (294, 15), "mnist-trades": (139, 30)}
FOOL_PGD = ["mnist-pgd", "mnist-single-step"]  # on mnist-trades, PGD misses only two images


def evaluate(case, count=None, model=None, **options):
    data, options = (case.images[:count], case.labels[:count]), {"eps": case.eps} | options
    return unshaken.evaluate(model or case.model, data, **{"norm": case.norm} | options)


@pytest.mark.parametrize("name", ORDINARY | ROUGH)
def test_as_strong_as_autoattack_in_far_fewer_passes(name, reference_case):
    case, (most, saving) = reference_case(name), (ORDINARY | ROUGH)[name]
    counter = PassCounter(case.model)
    result = evaluate(case)
    allowance = 2 if name in ROUGH else len(case.labels) // 1000
    missed = (result.robust & ~case.robust).nonzero().flatten().tolist()
    assert len(missed) <= allowance  # breaking other images does not make up for these
    assert result.robust.sum() <= min(case.robust.sum(), most + (name in ORDINARY))
    assert case.passes / counter.total >= saving
    assert [each.code for each in result.findings] == (name in FOOL_PGD) * ["misleading-gradients"]


def test_the_margin_that_the_finding_states_is_real(reference_case):
    result = evaluate(case := reference_case("mnist-single-step"), 100)
    stated = float(result.findings[0].split(" points")[0].split()[-1]) / 100
    plain = evaluate(case, 100, suite="pgd")
    assert 0.03 <= stated <= plain.robust_accuracy - result.robust_accuracy + 1e-9


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["traced", "by hand"])
def test_the_form_of_the_activations_does_not_change_the_verdict(form, reference_case):
    case = reference_case("mnist-single-step")
    by_hand = Around(nn.Identity(), after=lambda x: x * (x > 0))
    layers = (by_hand if isinstance(layer, nn.ReLU) else layer for layer in case.model)
    model = nn.Sequential(*layers).eval()
    if form == "traced":
        model = torch.jit.trace(case.model, case.images[:2])
    assert abs(evaluate(case, 60, model).robust.sum() - evaluate(case, 60).robust.sum()) <= 1


def test_under_l2_thresholds_do_not_hide_changes_of_a_few_pixels(reference_case):
    """This model shrugs off small changes, but a few pixels that cross its thresholds break it."""
    case, options = reference_case("mnist-pgd"), {"eps": 1.2, "norm": "l2"}
    spread = evaluate(case, 60, suite=unshaken.attacks.Apgd(), **options)
    assert evaluate(case, 60, **options).robust.sum() <= 33
    assert spread.robust.sum() > 40  # about 45, as its random start falls


def test_radii_agree_with_the_verdict_on_a_rough_model(reference_case):
    case = reference_case("mnist-single-step")
    radius = evaluate(case, 50, eps=0.5, radius=True).radius
    assert (radius > case.eps).sum() <= evaluate(case, 50).robust.sum() + 3


def test_under_l1_a_few_pixels_break_images_that_steps_hardly_move(reference_case):
    """The reference package's APGD breaks each of these. A descent leaves margins of up to 5."""
    case, hard = reference_case("cifar10-resnet20"), [19, 22, 37, 68, 71, 81]
    data = case.images[hard], case.labels[hard]
    assert unshaken.evaluate(case.model, data, eps=6, norm="l1", suite="quick").robust.all()
    result = unshaken.evaluate(case.model, data, eps=6, norm="l1")
    assert not result.robust.any()
    assert (result.adversarial - data[0]).abs().sum((1, 2, 3)).max() <= 6 + 1e-4
