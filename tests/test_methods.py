"""What holds for every method, and how parts combine."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import UNDER_LINF, PassCounter, patterns, teacher_for, tiny_cnn

import unshaken
from unshaken import InputError, Trainer, parts
from unshaken.data import open_data
from unshaken.methods.clock import Clock
from unshaken.methods.parts.perturbation import small_loss
from unshaken.methods.presets import PRESETS
from unshaken.runtime import Runtime

# Forward and backward passes per image, late in a run, for a network with BatchNorm.
PASSES = {
    ("clean",): (1, 1),
    ("fast", "fgsm", "r-fgsm", "fbf", "n-fgsm"): (2, 2),
    ("nuat", "nuat-wa", "nuat-hybrid", "gat", "gat-wa"): (4, 3),
    ("nuat2", "nuat2-wa"): (5, 4),
    ("union",): (6, 6),
    ("at",): (11, 11),
    ("at-te",): (12, 11),
    ("at-awp", "mart", "rslad"): (12, 12),
    ("at-te-cs", "at-te-xe-c", "trades", "trades-wa"): (13, 12),
    ("at-te-bs",): (14, 12),
    ("trades-awp",): (15, 14),
    ("mlcat-wp",): (21, 21),
    ("mlcat-wp-te",): (22, 21),
    ("mlcat-wp-xe-c", "mlcat-wp-xe-bs"): (22, 22),
    ("mlcat-wp-te-cs",): (23, 22),
    ("mlcat-wp-te-bs",): (24, 22),
}


def at_step(step, epochs, batches=1):
    clock = Clock(epochs, batches)
    clock.step = step
    return clock


def late_trainer(model, method, **options):
    options["teacher"] = teacher_for(method)
    trainer = Trainer(model, method, eps=0.1, epochs=10, batches=2, images=16, **options)
    trainer.clock.step = 17
    return trainer


def passes_of_a_step(model, method, step=17):
    counter, trainer = PassCounter(model), late_trainer(model, method)
    trainer.clock.step = step
    trainer.step(*patterns(16), torch.arange(16))
    return counter.forward / 16, counter.backward / 16


@pytest.mark.parametrize(("name", "passes"), [(n, p) for ns, p in PASSES.items() for n in ns])
def test_passes_per_step(name, passes):
    assert passes_of_a_step(tiny_cnn(), name) == passes
    assert PRESETS[name].passes == sum(passes)


def test_nuat_skips_a_reference_pass_that_nothing_would_notice():
    assert passes_of_a_step(tiny_cnn(norm=False), "nuat", step=16) == (3, 3)


def test_ensembling_costs_nothing_before_it_starts():
    assert passes_of_a_step(tiny_cnn(), "at-te-bs", step=0) == (12, 12)


@pytest.mark.parametrize("name", UNDER_LINF)
def test_every_parameter_gets_a_gradient_under_autocast(name):
    model = tiny_cnn()
    trainer = late_trainer(model, name, runtime=Runtime(torch.device("cpu"), bfloat16=True))
    with trainer.loss(*patterns(16), torch.arange(16)) as loss:
        assert all(parameter.grad is None for parameter in model.parameters())
        loss.backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("name", [name for name in UNDER_LINF if name != "nuat-hybrid"])
def test_a_step_reads_nothing_back_from_the_device(name):
    trainer = late_trainer(tiny_cnn(), name)
    trainer.clock.step = 16
    with torch.profiler.profile() as profile:
        trainer.step(*patterns(16), torch.arange(16))
    reads = [event for event in profile.events() if event.name in ("aten::item", "aten::nonzero")]
    assert [event for event in reads if event.cpu_parent is None] == []


@pytest.fixture(scope="module")
def fashion():
    images = open_data("sample").training().limited(1500)
    return F.avg_pool2d(images.tensor() / 255, 2), images.labels


@pytest.mark.parametrize("name", UNDER_LINF)
def test_five_epochs_on_1500_images_learn(name, fashion):
    train = partial(unshaken.train, "small-cnn", fashion, eps=0.05, epochs=5, progress=False)
    steps = {"batch_size": 16} if name == "ibp" else {}  # bounds need some hundreds of steps
    run = train(method=name, teacher=teacher_for(name) and train().model, **steps)
    best = run.history[run.best_epoch - 1]
    assert best["val_clean_accuracy"] > 0.55
    assert best["val_robust_accuracy"] > (0.2 if name == "clean" else 0.45)


@pytest.mark.parametrize("name", ["fast", "mlcat-wp-te-bs", "nuat2-wa", "nuat-hybrid", "trades"])
@pytest.mark.parametrize(("classes", "epochs", "norm"), [(2, 1, "l2"), (30, 3, "linf")])
def test_presets_work_away_from_their_papers(name, classes, epochs, norm):
    data, model = patterns(900, classes), tiny_cnn(classes)
    options = {"eps": 0.03, "norm": norm, "epochs": epochs, "batch_size": 32, "progress": False}
    run = unshaken.train(model, data, method=name, **options)
    assert len(run.history) == epochs
    assert run.history[-1]["val_robust_accuracy"] > 0.8


def test_a_ramp_still_rises_in_a_run_of_one_epoch():
    ramp = unshaken.method("nuat-wa").loss[1].weight
    assert ramp.at(at_step(5, epochs=1, batches=10)) == 2
    assert ramp.at(at_step(5, epochs=2, batches=10)) == 0


@pytest.mark.parametrize(
    ("epoch", "lr"), [(0, 0), (20, 0.05), (40, 0.1), (80, 0.02), (85, 0.02), (86, 2e-3), (91, 2e-4)]
)
def test_nuat_has_the_papers_learning_rates(epoch, lr):
    nuat = unshaken.method("nuat")
    assert nuat.lr * nuat.schedule.at(at_step(epoch * 766, 100, 766)) == pytest.approx(lr)


def test_small_loss_has_the_papers_values_and_stays_below_a_guess():
    assert (small_loss(10), small_loss(100)) == pytest.approx((1.5, 4.0))
    assert all(0 < small_loss(classes) < math.log(classes) for classes in (2, 3, 1000, 20_000))


def test_the_ensembling_weight_is_the_papers_at_a_hundred_classes():
    images, labels = patterns(16, classes=100)
    seen = {}

    def spy(step):
        seen["logits"], seen["target"] = (
            step.logits("adversarial"),
            step.notes["ensembling targets"]["adversarial"],
        )
        return torch.zeros(())

    trainer = late_trainer(tiny_cnn(100), unshaken.method("at-te").adding(spy))
    loss = trainer.step(images, labels, torch.arange(16))
    penalty = 3000 * ((seen["logits"].softmax(1) - seen["target"]) ** 2).mean()
    assert loss.item() == pytest.approx((F.cross_entropy(seen["logits"], labels) + penalty).item())


def test_tables_follow_the_image_and_not_its_place_in_the_batch():
    images, labels = patterns(16)
    model, order = tiny_cnn(), torch.randperm(16)
    expected = 0.1 * model.eval()(images).softmax(1)
    trainer = late_trainer(model, "at-te")
    trainer.step(images[order], labels[order], order)
    torch.testing.assert_close(trainer.state_dict()["parts"]["loss.1"]["clean"], expected)


def test_diagnostics_are_those_of_the_training_pass():
    losses, crossings = [], []

    def spy(step):
        with torch.no_grad():
            logits, adversarial = step.logits("adversarial"), step.images["adversarial"]
            losses.append(F.cross_entropy(logits, step.labels, reduction="none"))
            crossings.append((step.images["boundary"] != adversarial).flatten(1).any(1))
        return torch.zeros(())

    method = unshaken.method("at-te-bs").adding(spy)
    run = unshaken.train(tiny_cnn(), patterns(400), method=method, eps=0.1, epochs=1, batch_size=32)
    (row,), losses = run.history, torch.cat(losses)
    assert row["true_class_probability"] == pytest.approx((-losses).exp().mean().item())
    for start in 0.0, 0.5, 2.0:
        inside = losses[(losses >= start) & (losses < start + 0.5)]
        assert row[f"loss_{start}_share"] == pytest.approx(len(inside) / len(losses))
        assert row[f"loss_{start}_probability"] == pytest.approx((-inside).exp().mean().item())
    assert row["crossed_share"] == pytest.approx(
        torch.cat(crossings).float().mean().item(), abs=0.02
    )
    assert 10 * (1 - row["crossed_share"]) <= row["crossing_step"] < 10


def test_a_mixture_that_no_paper_made_learns():
    method = unshaken.method("nuat-wa", perturbation={"rounds": 2})
    method = method.adding(parts.CrossEntropy(view="boundary"), parts.Ensembling())
    run = unshaken.train(tiny_cnn(), patterns(600), method=method, eps=0.05, epochs=4)
    assert run.history[-1]["val_robust_accuracy"] > 0.9


def examples_of(method, step):
    seen = {}

    def spy(step):
        seen.update(step.images)
        return torch.zeros(())

    trainer = late_trainer(tiny_cnn(), method.adding(spy))
    trainer.clock.step = step
    trainer.step(*patterns(16))
    return seen["adversarial"]


def test_the_ablations_change_the_attack_as_they_should():
    nuat, even, odd = unshaken.method("nuat"), 16, 17
    plain, guided = examples_of(nuat, even), examples_of(nuat, odd)
    assert not torch.equal(plain, guided)
    assert torch.equal(examples_of(nuat.but(attack={"weight": 0}), odd), plain)  # A1
    assert torch.equal(examples_of(nuat.but(attack={"alternate": False}), even), guided)  # A2
    a3 = nuat.but(attack={"weight": nuat.loss[1].weight}, loss=[parts.CrossEntropy()])
    assert torch.equal(examples_of(a3, odd), guided)


@pytest.mark.parametrize(
    ("preset", "changes", "reason"),
    [
        ("at-te-bs", {"attack": None}, "no attack makes any"),
        ("clean", {"attack": {"kind": "pgd"}}, "no loss term reads the attack's images"),
        ("clean", {"perturbation": {}}, "weight perturbation maximises"),
        ("trades", {"loss": [parts.Consistency(distance="kl", weight=1)]}, "reads the labels"),
        ("trades", {"attack": {"start": "clean"}}, "KL has no gradient"),
        ("nuat", {"loss": [parts.CrossEntropy()]}, "give the attack its own weight"),
        ("nuat-hybrid", {"schedule": parts.Stairs(points={0: 1})}, "cyclic"),
        ("nuat2", {"attack": {"first_on": "delivered-average"}}, "Add averaging"),
        ("at", {"loss": [parts.CrossEntropy(), *[parts.Ensembling()] * 2]}, "share their tables"),
        ("at", {"attack": {"step": 3}}, "Did you mean 'steps'"),
        ("at", {"attack": {"kind": "pdg"}}, "Did you mean 'pgd'"),
        ("at", {"attack": {"steps": 0}}, "steps: .* greater than or equal to 1"),
        ("at", {"schedule": {"points": {0.5: 1}}}, "start at 0"),
        ("at", {"loss": [{"kind": "cross-entropy", "weight": -1}]}, "weight: .* greater"),
    ],
)
def test_a_senseless_mixture_is_refused_with_the_reason(preset, changes, reason):
    with pytest.raises(InputError, match=reason):
        unshaken.method(preset, **changes)


@pytest.mark.parametrize("name", PRESETS)
def test_a_method_survives_being_written_out(name):
    assert unshaken.Method(**PRESETS[name].model_dump(mode="json")) == PRESETS[name]


def test_a_trainer_says_what_a_table_needs():
    with pytest.raises(InputError, match="Pass `images`"):
        Trainer(tiny_cnn(), "at-te", eps=0.1, batches=2)
    with pytest.raises(InputError, match="pass `index`"):
        late_trainer(tiny_cnn(), "at-te").step(*patterns(16))


@pytest.mark.parametrize("spoil", [lambda x: x - 0.5, lambda x: (x * 255).byte()])
def test_a_trainer_checks_its_first_batch(spoil):
    images, labels = patterns(16)
    with pytest.raises(InputError, match=r"in \[0, 1\]"):
        Trainer(tiny_cnn(), eps=0.1, batches=1).step(spoil(images), labels)


def test_a_trainer_refuses_steps_past_its_schedule():
    trainer = Trainer(tiny_cnn(), "fgsm", eps=0.1, epochs=1, batches=1)
    trainer.step(*patterns(16))
    with pytest.raises(InputError, match="planned steps are done"):
        trainer.step(*patterns(16))


def test_the_perturbation_is_taken_back_when_the_users_step_fails():
    model = tiny_cnn().double()
    before, (images, labels) = model[0].weight.clone(), patterns(16)
    with pytest.raises(KeyError), late_trainer(model, "at-awp").loss(images.double(), labels):
        assert not torch.allclose(model[0].weight, before)
        raise KeyError
    torch.testing.assert_close(model[0].weight, before)


def test_sgd_can_leave_batch_norm_out_of_the_decay():
    model = tiny_cnn()
    trainer = late_trainer(model, unshaken.method("at", optimiser={"decay_batch_norm": False}))
    decays = {p: g["weight_decay"] for g in trainer.optimiser.param_groups for p in g["params"]}
    for layer in model:
        expected = 0 if isinstance(layer, nn.BatchNorm2d) else 5e-4
        assert all(decays[parameter] == expected for parameter in layer.parameters())
