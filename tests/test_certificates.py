"""Bounds are sound, exact where a closed form exists, and refuse what they cannot cover."""

import copy
import itertools
import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toys import Around, lowest_linear_margins, patterns, tiny_cnn

import unshaken
from unshaken import InputError, Threat, losses, models
from unshaken.certification import certifier
from unshaken.certification.bounds import Bounds
from unshaken.certification.certifier import Certifier

THREATS = [Threat(0.02), Threat(0.15, "l2"), Threat(0.4, "l1")]
ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, lambda: nn.GELU("tanh")),
]


class Residual(nn.Sequential):
    def forward(self, x):
        y = -super().forward(x)
        y -= 0.5 * x
        return torch.cat([y[:, :2].flip(3), y[:, 2:]], 1)


def random_network(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    pools = nn.MaxPool2d(2), nn.AvgPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(3)
    network = nn.Sequential(
        unshaken.Standardise([0.4, 0.5], [0.3, 0.2]),
        rng.choice([nn.Identity(), nn.ReflectionPad2d(1), nn.ConstantPad2d(1, 0.3)]),
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), rng.choice(ACTIVATIONS)()),
        Residual(nn.Conv2d(4, 4, 3, padding=1, groups=2), rng.choice([nn.ReLU(True), nn.SiLU()])),
        *(rng.choice(pools), nn.Dropout(), nn.Flatten(), nn.LazyLinear(8)),
        rng.choice([nn.Identity(), nn.BatchNorm1d(8), nn.LayerNorm(8)]),
        *(rng.choice(ACTIVATIONS)(), nn.Linear(8, 4)),
    )
    network(torch.rand(30, 2, 6, 6))
    with torch.no_grad():
        network[3].weight.normal_()  # of either sign
    return network.eval()


def lowest_found(network, threat, images, labels):
    """The margin of the best of many attacks, none of which stops at the boundary."""
    attack = unshaken.attacks.Pgd(steps=12, loss="margin")
    points = attack(network, images.repeat(8, 1, 1, 1), labels.repeat(8), threat)
    return losses.margin(network(points), labels.repeat(8)).view(8, -1).amin(0)


@pytest.mark.parametrize("seed", range(24))
def test_no_attack_gets_below_a_bound(seed):
    network, threat = random_network(seed), THREATS[seed % 3]
    threat = Threat(threat.eps * 10 ** -(seed % 4 / 1.5), threat.norm)
    images = torch.rand(3, 2, 6, 6).mul(1.2).sub(0.1).clamp(0, 1)
    labels, prover = network(images).argmax(1), Certifier(network, images)
    by_intervals = prover.by_intervals(threat, images, labels)
    by_lines = [prover.by_lines(threat, *each) for each in zip(images, labels, strict=True)]
    found = lowest_found(network, threat, images, labels)
    assert (by_intervals < found).all() and (torch.tensor(by_lines) < found).all()
    exact = prover.by_intervals(Threat(0.0), images, labels).float()
    assert_close(exact, losses.margin(network(images), labels), atol=0.03, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_linear_bounds_hold_for_every_layer_and_are_tighter(seed):
    network, threat, image = random_network(seed), THREATS[seed % 3], torch.rand(1, 2, 6, 6)
    prover = Certifier(network, image)
    with torch.no_grad():
        bounds = Bounds(prover.graph, threat, image.double(), tighten=prover._tighten)
        signs = torch.cat([torch.eye(4), -torch.eye(4)]).double()
        lowest = bounds.lowest(prover.graph.layers[-1], signs[None])[0]
        region = threat.around(image.expand(500, -1, -1, -1))
        logits = network(region.stretch(region.vertex(torch.randn_like(region.centre))))
        loose = Bounds(prover.graph, threat, image.double()).lowest_margins(signs[None])[0]
    assert (logits.double() @ signs.T >= lowest).all()
    assert lowest.sum() > loose.sum() or isinstance(network[-3], nn.LayerNorm)


@pytest.mark.parametrize("make", ACTIVATIONS)
def test_an_activation_lies_within_its_interval_and_between_its_lines(make):
    activation = make()
    layer = Certifier(nn.Sequential(nn.Flatten(), activation), torch.rand(1, 1, 1, 2)).graph.layers[
        -1
    ]
    given = certifier.Interval(3 * torch.randn(300).double(), torch.randn(300).double().exp())
    x = given.lower.lerp(given.upper, torch.linspace(0, 1, 400).double()[:, None])
    y, found, lines = activation(x), layer.interval(given), layer.lines(given)
    assert ((y - found.centre).abs() <= found.radius + 1e-7).all()
    assert (lines.lower_slope * x + lines.lower_offset <= y + 1e-7).all()
    assert (lines.upper_slope * x + lines.upper_offset >= y - 1e-7).all()


@pytest.mark.parametrize("threat", [Threat(0.02), Threat(0.2, "l2"), Threat(0.24, "l1")], ids=str)
def test_a_linear_model_is_certified_exactly_where_it_is_robust(threat):
    images, linear = 0.25 + torch.rand(200, 1, 6, 6) / 2, nn.Linear(36, 5)
    model = nn.Sequential(nn.Flatten(), linear).eval()
    labels = model(images).argmax(1)
    truth = lowest_linear_margins(linear.weight, linear.bias, images, labels, threat) > 0
    result = unshaken.evaluate(model, (images, labels), **vars(threat), certify=True)
    assert torch.equal(result.certified, truth) and 20 < truth.sum() < 198
    assert result.certified_accuracy == result.robust_accuracy == truth.double().mean()


def test_a_margin_that_rounding_could_close_is_not_certified():
    """Exactly, the lead is 1. In float32, the large terms may swallow it."""
    linear = nn.Linear(3, 2, bias=False)
    linear.weight.data = torch.tensor([[0.0, 0, 0], [2.0**25, 1, -(2.0**25)]])
    images, model = torch.ones(1, 1, 1, 3), nn.Sequential(nn.Flatten(), linear)
    assert Certifier(model, images).by_intervals(Threat(0.0), images, torch.tensor([1])) < 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "form",
    [
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: unshaken.export(model, "m.pt2", image_size=8),
        lambda model, x: torch.export.export(model, (x[:1],)),
        lambda model, x: torch.export.export(model, (x[:5],)),
        lambda model, x: Around(model, lambda x: x.mT.mT, lambda z: z.log_softmax(1)),
        lambda model, x: Around(model, after=lambda z: z.softmax(1)),
    ],
)
def test_the_models_form_does_not_change_its_certificates(form, victim):
    model, *data = victim
    options = {"eps": 0.03, "first": 20, "certify": True, "trust": True}
    ours, plain = (unshaken.evaluate(m, data, **options) for m in (form(model, data[0]), model))
    assert torch.equal(ours.certified, plain.certified) and plain.certified.any()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_a_single_output_is_certified_on_both_sides(ending):
    images, linear = torch.rand(60, 1, 2, 2), nn.Linear(4, 1)
    linear.weight.data.fill_(1), linear.bias.data.fill_(-2)
    lead, model = images.sum((1, 2, 3)) - 2, nn.Sequential(nn.Flatten(), linear, ending)
    result = unshaken.evaluate(model, (images, lead > 0), eps=0.01, certify=True)
    assert torch.equal(result.certified, result.robust) and 40 < result.robust.sum() < 60


@pytest.mark.parametrize("name", ["small-cnn", "quick-resnet-4", "resnet18-x0.05", "wrn-10-1"])
def test_our_networks_can_be_certified(name):
    images, model = torch.rand(2, 3, 8, 8), models.build(name, (3, 8, 8), 3).eval()
    result = unshaken.evaluate(model, (images, model(images).argmax(1)), eps=1e-7, certify=True)
    assert result.certified.any() and result.robust.all()


def through_a_view(x):
    x = x + 0
    x[:, :1].mul_(2)
    return x


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (nn.GroupNorm(1, 3), r"before \(GroupNorm\) uses the operator native_group_norm"),
        (lambda x: x * x, "mul in a way that has no bounds"),
        (lambda x: x + 0.01 * torch.randn(x.shape), "draws random numbers"),
        (lambda x: x - 0.01 * x.mean(0), "uses the operator mean"),
        (lambda x: x if x.sum() > 0 else -x, "uses the operator gt"),
        (lambda x: x.flip(0), "flip in a way"),
        (lambda x: x.half().float(), "computes in torch.float16"),
        (nn.BatchNorm2d(3, track_running_stats=False), "across the images"),
        (through_a_view, "overwritten through a view"),
        (lambda x: x / float(x.detach().numpy().max()), "reads or sets values"),
    ],
)
def test_any_other_layer_is_refused_by_name(before, message, victim):
    with pytest.raises(InputError, match=message):
        unshaken.evaluate(Around(victim[0], before), victim[1:], eps=0.01, first=4, certify=True)


def set_as_data(logits):
    logits.data = logits.data - torch.arange(10)
    return logits


def with_a_changing_constant(logits):
    logits = logits * (weights := torch.arange(10.0))
    return logits * weights.fill_(1)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (through_a_view, "overwritten through a view"),
        (set_as_data, "sets values"),
        (with_a_changing_constant, "changes a constant"),
        (lambda z, calls=itertools.count(): z * (1 + (next(calls) > 0)), "does not compute"),  # noqa: B008
    ],
)
def test_a_model_that_is_not_what_its_trace_says_is_refused(after, message, victim):
    with pytest.raises(InputError, match=message):
        Certifier(Around(victim[0], after=after), victim[1])


def test_a_model_that_cannot_be_certified_is_refused_before_it_trains(command, npz):
    Path("net.py").write_text(
        "from toys import nn, tiny_cnn\nbuild = lambda: nn.Sequential(nn.PReLU(), tiny_cnn())"
    )
    code, _, said = command("train --data toy.npz --model net.py:build --eps 0.1 --certify")
    assert code == 2 and "prelu" in said and "epoch" not in said


def test_ibp_trains_a_network_that_pools_in_channels_last(monkeypatch):
    monkeypatch.setattr("unshaken.runtime.shortcuts.HAS_SLOW_ARITHMETIC", True)  # on any CPU
    data = patterns(64, shape=(3, 16, 16))
    run = unshaken.train("preact-resnet18-x0.25", data, method="ibp", eps=1e-4, epochs=1)
    assert math.isfinite(run.history[0]["loss"])


def test_a_certified_image_that_breaks_is_an_error(victim, monkeypatch):
    monkeypatch.setattr(Certifier, "by_intervals", lambda *given: torch.ones(len(given[-1])))
    with pytest.raises(unshaken.TrainingError, match="broke an image that was certified"):
        unshaken.evaluate(victim[0], victim[1:], eps=0.2, certify=True)


def test_images_that_intervals_prove_are_spared_the_attack(victim):
    plain, proven = (
        unshaken.evaluate(victim[0], victim[1:], eps=0.005, certify=c) for c in (False, True)
    )
    assert torch.equal(plain.robust, proven.robust) and proven.certified_accuracy > 0.9
    assert proven.stages[2]["attacked"] < 40 < plain.stages[1]["attacked"]


@pytest.mark.parametrize(("name", "least"), [("cifar10-certified", 1), ("cifar10-l2", 0.9)])
def test_published_certified_models_are_certified(name, least, reference_case):
    case = reference_case(name)
    data, threat = (case.images[:40], case.labels[:40]), {"eps": case.eps, "norm": case.norm}
    result = unshaken.evaluate(case.model, data, **threat, certify=True)
    assert result.certified.sum() >= least * case.robust[:40].sum()
    assert not (result.certified & ~case.robust[:40]).any()


def interval_loss(model, x, y, eps):
    """For tiny_cnn, from the equations: BatchNorm has the clean batch's statistics."""
    conv, norm, *_, head = model
    low, high = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    variance, mean = torch.var_mean(conv(x), (0, 2, 3), correction=0, keepdim=True)
    scale = norm.weight.view(-1, 1, 1) / (variance + norm.eps).sqrt()
    centre = (conv((low + high) / 2) - mean) * scale + norm.bias.view(-1, 1, 1)
    radius = F.conv2d((high - low) / 2, conv.weight.abs(), None, 2, 1) * scale.abs()
    low, high = ((centre + sign * radius).relu().flatten(1)[:, None] for sign in (-1, 1))
    rows = head.weight - head.weight[y][:, None]
    worst = (rows * high.where(rows > 0, low)).sum(2) + head.bias - head.bias[y][:, None]
    return F.cross_entropy(worst, y)


@pytest.mark.parametrize(("step", "share"), [(2, 1 / 8), (7, 1)])
def test_ibp_follows_its_equations(step, share):
    (images, labels), model = patterns(12), tiny_cnn().double()
    expected = interval_loss(twin := copy.deepcopy(model), images.double(), labels, 0.11 * share)
    expected.backward()
    trainer = unshaken.Trainer(model, "ibp", eps=0.1, epochs=1, batches=10)
    trainer.clock.step = step
    with trainer.loss(images.double(), labels) as loss:
        loss.backward()
    assert_close(loss, expected)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_command_trains_for_certificates_and_reports_them(precision, command, npz):
    line = "train --data toy.npz --model quick-resnet-4 --method ibp --eps 0.02 --epochs 12"
    code, out, _ = command(f"{line} --batch-size 16 --precision {precision} --out run --json")
    share = json.loads(out)["certified_accuracy"]
    assert code == 0 and share > 0.8 and "Certified accuracy" in Path("run/report.html").read_text()
    assert command(f"eval run --require-certified {share}")[0] == 0
    assert command("eval run --eps 0.1 --require-certified 0.8")[0] == 3
    assert "Certified" in unshaken.report("run", out="table.md").read_text()


def test_a_study_shows_both_bounds_under_a_threat_of_its_own(npz):
    settings = {"data": str(npz), "model": "quick-resnet-4", "eps": 0.02, "epochs": 3}
    column = {"attack": "standard", "certify": True, "threats": ["l2:0.001"], "limit": 10}
    Path("study.yaml").write_text(json.dumps({"settings": settings, "columns": {"L2": column}}))
    (cell,) = unshaken.reproduce("study.yaml", out="out").to_dict()["cells"]
    assert 0 < cell["certified"] <= cell["mean"] and not math.isnan(cell["mean"])
