"""The named methods. Published ones carry their CIFAR-10 ResNet-18 settings."""

from typing import Any

from unshaken.errors import choose
from unshaken.methods.method import Method
from unshaken.methods.parts import (
    Adam,
    Averaging,
    Consistency,
    CrossEntropy,
    Cyclic,
    Distillation,
    Ensembling,
    GaussianNoise,
    Guard,
    Guided,
    Hybrid,
    IntervalBounds,
    Mart,
    Muon,
    Noisy,
    Perturbation,
    Pgd,
    Ramp,
    Selection,
    Sgd,
    Stairs,
    TwoStep,
    Watchdog,
)

PRESETS: dict[str, Method] = {}
SUMMARIES: dict[str, str] = {}


def method(preset: str | Method, /, **changes: Any) -> Method:
    """The preset of this name, with any of its parts or settings changed."""
    start = preset if isinstance(preset, Method) else choose("method", preset, PRESETS)
    return start.but(**changes)


def _name(name: str, summary: str, value: Method) -> Method:
    PRESETS[name], SUMMARIES[name] = value.as_preset(name), summary
    return PRESETS[name]


def _tenths(*positions: float) -> Stairs:
    return Stairs(points={0: 1} | {at: 10 ** -(i + 1) for i, at in enumerate(positions)})


ADVERSARIAL, BOUNDARY = CrossEntropy(view="adversarial"), CrossEntropy(view="boundary")
CLEAN = CrossEntropy(view="clean")

# Ours

fast = _name(
    "fast",
    "the default: Muon, and as few attack steps as the data allows",
    Method(
        attack=Pgd(steps=1, size=1.75),
        watchdog=Watchdog(
            stronger=[Pgd(steps=k, size=a) for k, a in ((2, 0.75), (3, 0.55), (5, 0.4), (10, 0.25))]
        ),
        overshoot=1.1,
        loss=[CrossEntropy(smoothing=0.3)],
        optimiser=Muon(),
        guard=Guard(),
        schedule=Ramp(points={0: 0, 0.1: 1, 1: 0}, moves="per-step"),
        selection=Selection(attack="margin", steps=5, leeway=0.02),
        calibrate=True,
        light_augmentation=True,
        # Staying near the clean output keeps more of what a network knows than fitting the attack.
        fine_tuning_loss=[CLEAN, Consistency(distance="kl", weight=3)],
        gpu_activation="silu",  # it pays in the long runs that a GPU allows
        lr=0.01,
        epochs=10,
        batch_size=128,
    ),
)

_name(
    "union",
    "fast, for several threats: each step takes five attack steps under one of them",
    fast.but(attack=Pgd(steps=5), watchdog=None),
)

# For certificates. An attack cannot tell which epoch certifies best, so the last is delivered.

certified = fast.but(
    watchdog=None, guard=None, selection={"leeway": 1}, fine_tuning_loss=None, gpu_activation=None
)
_name(
    "ibp",
    "interval bound propagation, for certificates",
    certified.but(
        attack=None,
        loss=[IntervalBounds()],
        optimiser=Adam(),  # bounds need sparse weights, and Muon makes dense ones
        warmup=0.4,
        batch_size=64,
        epochs=20,
    ),
)
_name(
    "gaussian",
    "Gaussian noise in place of an attack, for randomised smoothing under L2",
    certified.but(attack=GaussianNoise(), overshoot=1, loss=[ADVERSARIAL]),
)

# Hameed and Buesser: Boundary Adversarial Examples Against Adversarial Overfitting

at = _name(
    "at",
    "PGD adversarial training, ten steps",
    Method(
        attack=Pgd(steps=10),
        loss=[ADVERSARIAL],
        schedule=_tenths(100 / 200, 150 / 200),
        selection=Selection(attack="pgd", steps=20),
        lr=0.1,
        epochs=200,
        batch_size=128,
    ),
)
wp = _name(
    "mlcat-wp",
    "at, with weights perturbed against the small losses",
    at.but(perturbation=Perturbation()),
)

for base, weight in (at, 30), (wp, 3):
    te = Ensembling(weight=weight)
    _name(f"{base.name}-te", f"{base.name}, with temporal ensembling", base.adding(te))
    for suffix, helper in ("bs", BOUNDARY), ("cs", CLEAN):
        _name(
            f"{base.name}-te-{suffix}",
            f"{base.name}-te, with both loss terms on {helper.view} images as well",
            base.adding(helper, te.but(views=["adversarial", helper.view])),
        )

_name("at-te-xe-c", "at-te, plus cross-entropy on clean images", PRESETS["at-te"].adding(CLEAN))
_name("mlcat-wp-xe-c", "mlcat-wp, plus cross-entropy on clean images", wp.adding(CLEAN))
_name("mlcat-wp-xe-bs", "mlcat-wp, plus cross-entropy on boundary images", wp.adding(BOUNDARY))

# Sriramanan et al.: Towards Efficient and Effective Adversarial Training

nuat = _name(
    "nuat",
    "one attack step, and the nuclear norm of the change in logits",
    Method(
        attack=Guided(distance="nuclear"),
        loss=[CLEAN, Consistency(distance="nuclear", weight=Ramp(points={0: 0, 0.9: 4.5}))],
        schedule=Cyclic(peak=0.4, end=0.9, freeze=0.8, drops=(0.86, 0.91)),
        selection=Selection(attack="i-fgsm", steps=7),
        lr=0.1,
        epochs=100,
        batch_size=64,
    ),
)
nuat_wa = _name(
    "nuat-wa",
    "nuat, with weight averaging",
    nuat.but(
        loss=[CLEAN, Consistency(distance="nuclear", weight=Ramp(points={0: 0, 1: 4}))],
        schedule=Cyclic(peak=0.25),
        averaging=Averaging(),
    ),
)
_name("nuat2", "nuat, with a second attack step", nuat.but(attack=TwoStep()))
_name(
    "nuat2-wa",
    "nuat-wa, with two attack steps, the first on averaged weights",
    nuat_wa.but(attack=TwoStep(first_on="own-average")),
)
_name("nuat-hybrid", "nuat-wa, with a second step where needed", nuat_wa.but(attack=Hybrid()))

# Baselines

gat_weight = Stairs(points={0: 10, 0.86: 40}, moves="per-epoch")
gat = _name(
    "gat",
    "one attack step, and the squared change in probabilities",
    nuat.but(
        attack=Guided(distance="squared"),
        loss=[CLEAN, Consistency(distance="squared", weight=gat_weight)],
        schedule=_tenths(0.71, 0.86),
    ),
)
_name("gat-wa", "gat, with weight averaging", gat.but(averaging=Averaging()))
_name(
    "clean",
    "ordinary training, with no attack",
    gat.but(attack=None, loss=[CLEAN], selection={"by": "clean"}),
)
fgsm = _name(
    "fgsm",
    "one step from the clean image; prone to collapse",
    gat.but(
        attack=Pgd(steps=1, size=1, start="clean"),
        loss=[ADVERSARIAL],
        selection=Selection(attack="margin"),
    ),
)
_name(
    "r-fgsm",
    "half a budget of noise, then half a step; prone to collapse",
    fgsm.but(attack=Pgd(steps=1, size=0.5, start="corner", noise=0.5)),
)
fbf = _name(
    "fbf",
    "one long step from a uniform start, on a short cyclic schedule",
    fgsm.but(
        attack=Pgd(steps=1, size=1.25, mode="train"),
        schedule=Cyclic(peak=0.5),
        lr=0.2,
        epochs=30,
        batch_size=128,
    ),
)
_name("n-fgsm", "strong noise and one step, left unprojected", fbf.but(attack=Noisy()))
trades = _name(
    "trades",
    "clean cross-entropy, and KL to a ten-step attack",
    at.but(
        attack=Pgd(steps=10, start="jitter", objective="kl"),
        loss=[CLEAN, Consistency(distance="kl", weight=6)],
        schedule=_tenths(100 / 110, 105 / 110),
        epochs=110,
    ),
)
_name("trades-wa", "trades, with weight averaging", trades.but(averaging=Averaging()))
_name(
    "mart",
    "ten attack steps, with more weight on misclassified images",
    at.but(
        attack=Pgd(steps=10, start="jitter"),
        loss=[Mart(weight=5)],
        optimiser=Sgd(weight_decay=3.5e-3),
        schedule=_tenths(74 / 120, 89 / 120, 99 / 120),
        lr=0.01,
        epochs=120,
    ),
)
awp = Perturbation(rounds=1, scale="per-tensor", objective="cross-entropy")
_name("at-awp", "at, with adversarial weight perturbation", at.but(perturbation=awp))
_name(
    "trades-awp",
    "trades, with adversarial weight perturbation",
    trades.but(
        perturbation=awp.but(size=0.005, objective="training-loss", start=10 / 200),
        schedule=at.schedule,
        epochs=at.epochs,
    ),
)

# Zi et al.: Revisiting Adversarial Robustness Distillation

_name(
    "rslad",
    "ten attack steps and both losses on a robust teacher's soft labels; needs a teacher",
    at.but(
        attack=Pgd(steps=10, start="jitter", objective="teacher"),
        # 5/6 and 1/6, in code that also takes the mean over CIFAR-10's ten classes.
        loss=[Distillation(weight=5 / 60), Distillation(view="clean", weight=1 / 60)],
        optimiser=Sgd(weight_decay=2e-4),
        schedule=_tenths(215 / 300, 260 / 300, 285 / 300),
        epochs=300,
    ),
)
