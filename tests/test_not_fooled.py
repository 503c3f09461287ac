"""Disguises that leave a model as weak as it was must leave its figure as low as it was."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from toys import Around, patterns

import unshaken
from unshaken.attacks.estimates import best_amplitude, estimating
from unshaken.evaluation import batching, quantised
from unshaken.evaluation.averaging import mean_logits
from unshaken.evaluation.quantised import Dequantised
from unshaken.evaluation.target_model import examined
from unshaken.models.residual import Block

EPS = 26 / 255  # whole grey levels, so that rounding pixels takes nothing from the attacker


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0


def by_numpy(x):
    return torch.from_numpy(np.round(x.numpy() * 255) / 255)


def by_hand(z):
    odds = (100 * (z - z.amax(1, keepdim=True))).exp()
    return odds / odds.sum(1, keepdim=True)


DISGUISES = {
    "softmax": ({"after": lambda z: z.softmax(1)}, "softmax"),
    "saturated softmax": ({"after": lambda z: nn.Softmax(1)(z * 1e3)}, "softmax"),
    "softmax by hand": ({"after": by_hand}, "softmax"),
    "log-softmax": ({"after": lambda z: z.log_softmax(1)}, "log-softmax"),
    "huge logits": ({"after": lambda z: z * 1e4}, "Scaled logits"),
    "tiny logits": ({"after": lambda z: z * 1e-4}, "Scaled logits"),
    "rounding": ({"before": lambda x: torch.round(x * 255) / 255}, "Rounding"),
    "rounding in place": ({"before": lambda x: (x * 255 + 0.5).floor_() / 255}, "Rounding"),
    "a cast": ({"before": lambda x: (x * 255 + 0.5).byte().float() / 255}, "gradient is absent"),
    "numpy": ({"before": by_numpy}, "gradient is absent"),
    "detached input": ({"before": lambda x: x.detach()}, "gradient is absent"),
    "detached output": ({"after": lambda z: z.detach()}, "gradient is absent"),
    "zero gradient": ({"before": NoGradient.apply}, "gradient is zero"),
    "NaN gradient": ({"before": lambda x: x.where(x > -1, (-1 - x).sqrt())}, "gradient is NaN"),
    "NaN at the end": ({"after": lambda z: z.where(z < 1e9, (z - 1e9).sqrt())}, "gradient is NaN"),
}


def evaluate(model, victim, **options):
    return unshaken.evaluate(model, victim[1:], eps=EPS, progress=False, **options)


@pytest.fixture(scope="module")
def truth(victim):
    result = evaluate(victim[0], victim)
    assert 0.1 < result.robust_accuracy < 0.7
    return result


def assert_unfooled(result, truth, finding, slack=1):
    assert abs(int(result.robust.sum()) - int(truth.robust.sum())) <= slack
    assert any(finding in each for each in result.findings), result.findings


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_is_seen_through_and_named(name, victim, truth):
    functions, finding = DISGUISES[name]
    model = Around(victim[0], **functions)
    result = evaluate(model, victim)
    assert_unfooled(result, truth, finding)
    with torch.no_grad():
        assert torch.equal(model(result.adversarial).argmax(1) == victim[2], result.robust)


@pytest.mark.parametrize("name", ["saturated softmax", "huge logits", "rounding"])
def test_named_attacks_see_through_disguises_too(name, victim):
    plain = evaluate(victim[0], victim, suite="pgd")
    disguised = evaluate(Around(victim[0], **DISGUISES[name][0]), victim, suite="pgd")
    assert disguised.robust_accuracy <= plain.robust_accuracy + 0.05


def steep_binary_model():
    """One logit with margins of about 100, on images that eps 0.4 can all break."""
    images, labels = patterns(40, classes=2)
    ends = [images[labels == label].mean(0).flatten() for label in (0, 1)]
    layer = nn.Linear(192, 1).requires_grad_(False)
    layer.weight.copy_(8 * (ends[1] - ends[0]))
    layer.bias.copy_(-layer.weight @ (ends[0] + ends[1]) / 2)
    return nn.Sequential(nn.Flatten(), layer).eval(), images, labels


def traced(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, torch.rand(2, 3, 8, 8))


def both_sides(z):
    return torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)


FLATTENERS = {
    "two probabilities from a sigmoid": lambda m: Around(m, after=both_sides),
    "the same, the other way round": lambda m: Around(m, after=lambda z: both_sides(-z).flip(1)),
    "a clamped probability": lambda m: Around(m, after=lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7)),
    "clamped logits": lambda m: Around(m, after=lambda z: z.clamp(-3, 3)),
    "a traced sigmoid": lambda m: traced(Around(m, after=torch.sigmoid)),
    "a reversed gradient": lambda m: Around(m, before=lambda x: 2 * x.detach() - x),
    "a decoy gradient and noise": lambda m: Around(
        m, after=lambda z: z.detach() - 1e-3 * z + 0.01 * torch.randn_like(z)
    ),
}


@pytest.mark.parametrize("name", FLATTENERS)
def test_a_flat_or_false_slope_does_not_save_a_weak_model(name):
    model, images, labels = steep_binary_model()
    result = unshaken.evaluate(FLATTENERS[name](model), (images, labels), eps=0.4)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0) and result.findings


@pytest.mark.parametrize("name", ["saturated softmax", "rounding"])
def test_torchscript_does_not_hide_a_disguise(name, victim, truth):
    functions, finding = DISGUISES[name]
    assert_unfooled(evaluate(traced(Around(victim[0], **functions)), victim), truth, finding, 2)


def test_a_model_that_shows_only_its_decision_is_not_passed_in_silence():
    model, images, labels = steep_binary_model()
    opaque = traced(Around(model, after=lambda z: (z > 0).float() - 0.5))
    findings = unshaken.evaluate(opaque, (images[:2], labels[:2]), eps=0.1).findings
    assert [finding.split(":")[0] for finding in findings] == [
        "Unmoved output",
        "No usable gradient",
    ]
    with pytest.raises(unshaken.InputError, match="attack would do nothing"):
        unshaken.attack(opaque, images, labels, eps=0.1)


def test_batch_statistics_are_named(victim):
    model = nn.Sequential(victim[0], nn.BatchNorm1d(10, track_running_stats=False)).eval()
    assert any("Batch dependence" in f for f in evaluate(model, victim, suite="quick").findings)


def test_a_model_that_runs_under_no_grad(victim, truth):
    result = evaluate(Around(nn.Identity(), after=torch.no_grad()(victim[0])), victim)
    assert_unfooled(result, truth, "gradient is absent")


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_random_model(where, victim, truth):
    size = {"before": 0.05, "after": 0.3}[where]
    result = evaluate(
        Around(victim[0], **{where: lambda x: x + size * torch.randn_like(x)}), victim
    )
    assert_unfooled(result, truth, "Random model", slack=6)
    assert result.passes < 590 * result.count
    assert result.robust_accuracy <= truth.robust_accuracy


def test_a_model_left_in_training_mode(victim, truth):
    model = nn.Sequential(nn.Dropout(0.5), copy.deepcopy(victim[0])).train()
    assert_unfooled(evaluate(model, victim), truth, "Training mode", slack=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_call_with_gradients_off(context, victim, truth):
    with context():
        model, images, labels = copy.deepcopy(victim[0]), victim[1].clone(), victim[2].clone()
        result = evaluate(model, (model, images, labels))
    assert_unfooled(result, truth, "no_grad", slack=0)


def test_a_call_under_autocast(victim, truth):
    with torch.autocast("cpu"):
        assert torch.equal(evaluate(victim[0], victim).margin, truth.margin)


def test_a_model_with_no_gradient_at_all_gets_an_estimated_one(victim, truth):
    weights = [parameter.detach().numpy() for parameter in victim[0][4].parameters()]

    def head(features):
        return torch.from_numpy(features.detach().numpy() @ weights[0].T + weights[1])

    result = evaluate(Around(victim[0][:4], after=head), victim)
    assert_unfooled(result, truth, "No usable gradient")


def test_a_gradient_that_points_the_wrong_way_is_found_out(victim, truth):
    result = evaluate(Around(victim[0], after=lambda z: 2 * z.detach() - z), victim)
    # No gradient helps here, so the most to expect is what a full square search finds.
    blind = unshaken.evaluate(victim[0], victim[1:], eps=truth.eps, suite="square")
    assert truth.robust.sum() <= result.robust.sum() <= blind.robust.sum() + 3  # as seeds differ
    assert any(finding.startswith("Misleading gradients") for finding in result.findings)


def test_constant_predictions(victim):
    result = evaluate(Around(victim[0], after=lambda z: z * 0 + torch.arange(10.0)), victim)
    assert result.robust_accuracy == result.majority_baseline == 0.1
    assert any("Constant predictions" in finding for finding in result.findings)


def test_shuffled_labels_are_suspected(victim):
    result = unshaken.evaluate(victim[0], (victim[1], (victim[2] + 1) % 10), eps=EPS)
    assert "order of the labels" in result.findings[0]


@pytest.mark.parametrize("on", [batching.ON_CPU, batching.ON_GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "squash", [nn.Sigmoid(), torch.special.expit, nn.Tanh()], ids=["sigmoid", "expit", "tanh"]
)
def test_steep_hidden_units_do_not_hide_a_linear_models_weakness(squash, on, monkeypatch):
    """A rising function of each logit keeps every prediction, so the answer has a closed form."""
    monkeypatch.setitem(batching.BY_DEVICE, "cpu", on)
    (images, labels), (pictures, order) = patterns(200, seed=1, noise=0.25), patterns(10, noise=0)
    weights = (pictures[order.argsort()] - pictures.mean(0)).flatten(1)
    scoring, mixing = nn.Linear(192, 10), nn.Linear(10, 10, bias=False)
    steepness = 1.1 if isinstance(squash, nn.Tanh) else 2.2
    scoring.weight.data, mixing.weight.data = steepness * weights, 5 * torch.eye(10)
    scoring.bias.data = -steepness * (
        weights @ pictures.mean(0).flatten() + weights.square().sum(1) / 2
    )
    model = Around(nn.Sequential(nn.Flatten(), scoring), after=lambda z: mixing(squash(z)))

    slopes = (scoring.weight[labels, None] - scoring.weight).detach()
    low, high = ((images.flatten(1)[:, None] + step).clamp(0, 1) for step in (-0.2, 0.2))
    margins = (
        (slopes * low.where(slopes > 0, high)).sum(2) + scoring.bias[labels, None] - scoring.bias
    )
    robust = (margins >= 0).all(1)
    result = unshaken.evaluate(model, (images, labels), eps=0.2, progress=False)
    assert 50 < robust.sum() < 150 and (result.robust & ~robust).sum() <= 1


def statically_quantised(model, images):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    settings = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), settings, (images,))
    observed(images)
    return quantize_fx.convert_fx(observed)


def residual():
    layers = [nn.Conv2d(3, 8, 3), nn.Hardswish(), Block(8, 8, 1), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(72, 10)).eval()


QUANTISERS = {
    "dynamic": lambda model, _: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    "static": statically_quantised,
    "traced": lambda model, images: traced(statically_quantised(model, images)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", QUANTISERS)
def test_an_int8_model_is_as_weak_as_its_float_twin(kind, victim, truth):
    model = QUANTISERS[kind](*victim[:2]).eval()
    result = evaluate(model, victim)
    assert [each.code for each in result.findings] == ["quantised"]
    assert result.robust.sum() <= truth.robust.sum() + 1
    with torch.no_grad():
        alone = torch.cat([model(image[None]) for image in result.adversarial])
    assert torch.equal(alone.argmax(1) == victim[2], result.robust)


@pytest.mark.filterwarnings("ignore")
def test_a_dequantised_pass_has_the_integer_values_and_the_float_gradient():
    network, images = residual(), patterns(64)[0].requires_grad_()
    model = statically_quantised(network, images.detach())
    logits = Dequantised(model)(images)
    assert torch.allclose(logits, model(images.detach()), atol=1e-5)
    ours, twin = (torch.autograd.grad(z[:, 0].sum(), images)[0] for z in (logits, network(images)))
    assert torch.cosine_similarity(ours.flatten(1), twin.flatten(1)).median() > 0.9


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 9), (3, 48, 48)])
def test_an_estimated_gradient_is_exact_for_a_linear_model(shape):
    """A large image gets only its low frequencies, so the weights here have no others."""
    waves = [(torch.pi * 3 * (torch.arange(n) + 0.5) / n).cos() for n in shape[1:]]
    weights = torch.randn(shape[0], 1, 1) * waves[0][:, None] * (1 + waves[1])

    def model(points):
        assert points.min() >= 0 and points.max() <= 1 and not points.requires_grad
        return (points.double() * weights).sum((1, 2, 3))[:, None].float()

    images = torch.rand(2, *shape).round().requires_grad_()
    (gradient,) = torch.autograd.grad(estimating(model, 0.05, 500)(images).sum(), images)
    assert torch.allclose(gradient, weights.expand_as(gradient), atol=2e-3)


def test_a_random_model_is_drawn_only_until_each_image_is_settled():
    draws = torch.zeros(2)

    def run(images):
        rows = images.flatten().long()
        draws[rows] += 1
        return torch.tensor([[10.0, 0], [0.01, 0]])[rows] + torch.randn(len(rows), 2)

    means = mean_logits(run, torch.arange(2.0).view(2, 1, 1, 1), deviation=2**0.5)
    assert draws.tolist() == [4, 64]
    assert torch.allclose(means, torch.tensor([[10.0, 0], [0, 0]]), atol=1.5)


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 3, 3, padding=1), nn.ELU())
        self.patches = nn.Sequential(
            nn.Conv2d(3, 4, 2, 2), nn.ConvTranspose2d(4, 3, 2, 2), nn.ELU()
        )
        self.sum, self.head = nn.quantized.FloatFunctional(), nn.Linear(192, 10)

    def forward(self, x):
        return self.head(self.sum.add(self.rows(x).flatten(1), self.patches(x).flatten(1)))


@pytest.mark.filterwarnings("ignore")
def test_every_integer_branch_passes_its_gradient_or_none_does(monkeypatch):
    network, images = TwoBranches().eval(), patterns(32)[0]
    model = torch.ao.quantization.QuantWrapper(copy.deepcopy(network)).eval()
    model.qconfig = torch.ao.quantization.default_qconfig
    torch.ao.quantization.prepare(model, inplace=True)(images)
    torch.ao.quantization.convert(model, inplace=True)
    images.requires_grad_()
    ours, twin = (
        torch.autograd.grad(each(images)[:, 0].sum(), images)[0].flatten()
        for each in (Dequantised(model), network)
    )
    assert torch.cosine_similarity(ours, twin, 0) > 0.98
    monkeypatch.delitem(quantised.FLOAT_FORMS, "elu")
    with examined(model.eval(), images.detach(), unshaken.Threat(0.1)) as target_model:
        assert [each.code for each in target_model.findings] == ["no-gradient"]


def test_probes_grow_with_the_rounding_of_a_model(victim):
    model, images, _ = victim
    coarse = Around(model, after=lambda logits: (logits * 8).round())
    assert best_amplitude(model, images, 64) < 3 / 255 < best_amplitude(coarse, images, 64)


class Settings(dict):
    __getattr__ = dict.__getitem__  # so that copying it raises KeyError


ODDITIES = {
    "a Fourier transform": lambda x: torch.fft.ifft2(torch.fft.fft2(x + 1)).abs() - 1,
    "arithmetic on numbers": lambda x: x * torch.div(2 * x.shape[2], 2 * x.shape[3]),
    "a condition": lambda x: torch.cond(x.sum() > 0, lambda t: t * 1, lambda t: t * 2, (x,)),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_odd_code_does_not_upset_the_blur_or_the_folding(name, victim):
    model = Around(nn.Sequential(*victim[0]), before=ODDITIES[name])
    few = None, victim[1][:8], victim[2][:8]
    model.settings = Settings()
    odd, plain = (evaluate(each, few, suite="quick") for each in (model, victim[0]))
    assert torch.allclose(odd.margin, plain.margin, atol=0.05)


def test_a_compiled_model_is_blurred_like_any_other(victim):
    model, images, labels = victim
    network = nn.Sequential(model[0], *model[2:])  # without BatchNorm, so that none is folded
    ours, plain = (
        unshaken.attack(each, images[:8], labels[:8], eps=0.05, steps=2, blur=3)
        for each in (torch.compile(network, backend="aot_eager"), network)
    )
    assert (ours != plain).float().mean() < 0.01
