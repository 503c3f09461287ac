"""The named attacks, against their equations and the reference package."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toys import PassCounter, patterns, tiny_cnn

import unshaken
from unshaken import InputError, Threat, attacks

EPS = 0.1


def gradient(model, loss, point):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(loss(model(point)).sum(), point)[0]


def clip(point, images):
    return point.clamp(images - EPS, images + EPS).clamp(0, 1)


def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def probability_margin(logits, labels):
    p, true = logits.softmax(1), F.one_hot(labels, 10)
    return (p - true).max(1).values - (p * true).sum(1)


@pytest.fixture
def smooth():
    images, labels = patterns(70)
    return tiny_cnn().double().eval(), images.double(), labels


def seeded(attack, model, images, labels):
    """The attack's result, with the generator put back to where the attack found it."""
    with torch.random.fork_rng():
        return attack(model, images, labels, Threat(EPS))


@pytest.mark.parametrize("name", attacks.ATTACKS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 1.8)])
def test_an_attack_stays_inside_hurts_and_repeats(name, norm, eps, victim):
    model, images, labels = victim
    options = {
        "square": {"steps": 300},
        "spsa": {"steps": 20, "directions": 20, "lr": 0.04},
        "transfer": {"source": model},
        "fgsm": {},
    }.get(name, {"steps": 20})
    first, again = (
        unshaken.attack(model, images, labels, name, eps=eps, norm=norm, **options) for _ in "12"
    )
    assert torch.equal(first, again) and not first.requires_grad
    assert Threat(eps, norm).length(first - images).max() <= eps + 1e-6
    assert 0 <= first.min() <= first.max() <= 1
    assert accuracy(model, first, labels) < accuracy(model, images, labels) - 0.4
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("name", "steps"), [("fgsm", 1), ("i-fgsm", 7)])
def test_fgsm_follows_its_equation(name, steps, smooth):
    model, images, labels = smooth
    point = images
    for _ in range(steps):
        slope = gradient(model, lambda f: F.cross_entropy(f, labels), point)
        point = clip(point + EPS / steps * slope.sign(), images)
    assert_close(unshaken.attack(model, images, labels, name, eps=EPS), point)


@pytest.mark.parametrize(("steps", "size"), [(20, EPS / 4), (4, 2.5 * EPS / 4)])
@pytest.mark.parametrize("target", [None, "least-likely"])
def test_pgd_follows_its_equation(steps, size, target, smooth):
    model, images, labels = smooth
    result = seeded(attacks.Pgd(steps=steps, target=target), *smooth)
    least = model(images).scatter(1, labels[:, None], torch.inf).argmin(1)
    classes, sign = (least, -1) if target else (labels, 1)
    point = clip(images + torch.empty_like(images).uniform_(-EPS, EPS), images)
    for _ in range(steps):
        slope = gradient(model, lambda f: F.cross_entropy(f, classes), point)
        point = clip(point + sign * size * slope.sign(), images)
    assert_close(result, point)


def test_random_targets_cover_the_wrong_classes():
    model = nn.Flatten()  # each pixel is a class's logit
    images, labels = torch.full((200, 1, 2, 2), 0.5), torch.zeros(200).long()
    reached = model(unshaken.attack(model, images, labels, eps=EPS, target="random")).argmax(1)
    assert reached.bincount()[0] == 0 and reached.bincount()[1:].min() > 45


@pytest.mark.parametrize("name", ["gama", "gama-fw"])
def test_gama_follows_its_equation(name, smooth):
    model, images, labels = smooth
    result = seeded(attacks.named(name), *smooth)
    point = clip(images + EPS * (2 * torch.empty_like(images).bernoulli_(0.5) - 1), images)
    start = model(point).softmax(1).detach()
    for t in range(100):

        def loss(f, t=t):
            guidance = ((f.softmax(1) - start) ** 2).sum(1)
            return probability_margin(f, labels) + 50 * max(0, 1 - t / 25) * guidance

        sign, drops = gradient(model, loss, point).sign(), (t >= 60) + (t >= 85)
        if name == "gama":
            point = clip(point + 2 * EPS / 10**drops * sign, images)
        else:
            g = 0.5 / 5**drops
            point = clip(images + (1 - g) * (point - images) + g * EPS * sign, images)
    assert_close(result, point)


@pytest.mark.parametrize("fading", [False, True])
def test_the_nuclear_attack_follows_its_equation(fading, smooth):
    model, images, labels = smooth
    loss = "margin" if fading else "cross-entropy"
    result = seeded(attacks.Nuclear(weight=-3, loss=loss, fading=fading), *smooth)
    noise = torch.empty_like(images)
    noise = 2 * noise.bernoulli_(0.5) - 1 if fading else noise.uniform_(-1, 1)
    point, clean = clip(images + EPS * noise, images), model(images).detach()
    for t in range(100 if fading else 20):

        def objective(f, t=t):
            norm = sum(torch.linalg.matrix_norm(d, "nuc") for d in (f - clean).split(64)) / 70
            if fading:
                return probability_margin(f, labels).mean() - 3 * max(0, 1 - t / 25) * norm
            return F.cross_entropy(f, labels) - 3 * norm

        size = 2 * EPS / 10 ** ((t >= 60) + (t >= 85)) if fading else EPS / 4
        point = clip(point + size * gradient(model, objective, point).sign(), images)
    assert_close(result, point)


def test_spsa_estimates_the_gradient():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    images, labels = torch.rand(3, 3, 2, 2), torch.zeros(3).long()
    estimate = attacks.Spsa(directions=4000).estimate(model, images, labels)
    exact = (model[1].weight[1] - model[1].weight[0]).detach()
    assert_close(estimate.flatten(1), exact.expand(3, -1), atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["square", "spsa", "transfer"])
def test_a_black_box_attack_takes_no_gradient(name, smooth):
    model, images, _ = smooth
    counter = PassCounter(model)
    options = {"source": tiny_cnn().double().eval()} if name == "transfer" else {}
    attacks.named(name, steps=2, **options)(model, images, model(images).argmax(1), Threat(1e-3))
    assert counter.backward == 0


def test_restarts_combine_per_image(victim):
    model, images, labels = victim
    weak = {"eps": EPS, "steps": 1, "step_size": EPS}
    once, often = (unshaken.attack(*victim, **weak, restarts=n) for n in (1, 30))
    fooled = model(once).argmax(1) != labels
    assert torch.equal(often[fooled], once[fooled])
    assert accuracy(model, often, labels) < accuracy(model, once, labels)
    assert images.shape == often.shape


@pytest.mark.parametrize(
    ("name", "theirs", "norm", "eps"),
    [
        ("apgd", "apgd-ce", "linf", 0.1),
        ("apgd", "apgd-ce", "l2", 1.1),
        ("square", "square", "linf", 0.14),
        ("square", "square", "l2", 1.8),
    ],
)
def test_ours_is_as_strong_as_the_reference_packages(name, theirs, norm, eps, victim):
    package = pytest.importorskip("pyautoattack")
    model, images, labels = victim
    options = {"attacks": [theirs], "norm": norm.capitalize(), "eps": eps, "seed": 0}
    reference = package.AutoAttack(model, version="custom", **options)
    reference.apgd.n_restarts, reference.square.n_queries = 1, 500
    expected = accuracy(model, reference.run_standard_evaluation(images, labels)[0], labels)
    ours = unshaken.attack(*victim, name, eps=eps, norm=norm, steps=100 if name == "apgd" else 500)
    assert 0.1 < expected < 0.9
    assert accuracy(model, ours, labels) <= expected + 0.02


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 9), (1, 17, 4)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_square_takes_any_shape(shape, norm):
    images = torch.rand(5, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 2))
    labels = model(images).argmax(1)
    result = unshaken.attack(model, images, labels, "square", eps=0.01, norm=norm, steps=60)
    assert F.cross_entropy(model(result), labels) > F.cross_entropy(model(images), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "pdg"}, "Did you mean 'pgd'"),
        ({"step": 3}, "Did you mean 'steps'"),
        ({"steps": -1}, "steps: "),
        ({"name": "transfer"}, "source: Field required"),
        ({"eps": 8}, "8/255"),
        ({"eps": [0.1, 0.2]}, "eps must be a number"),
    ],
)
def test_bad_options_are_refused(options, message, victim):
    with pytest.raises(InputError, match=message):
        unshaken.attack(*victim, **{"eps": EPS} | options)


def test_passes_count_every_target_and_the_steps_really_taken():
    assert attacks.Apgd(steps=10, restarts=2).passes() == 40
    assert attacks.Apgd(steps=10, restarts=2, targets=9).passes() == 360
    assert [attacks.Nuclear(fading=fading).passes() for fading in (False, True)] == [40, 200]
    assert [attacks.Transfer(source="", via=via).passes() for via in ("pgd", "fgsm")] == [14, 2]
