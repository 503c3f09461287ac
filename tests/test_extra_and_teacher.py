"""Extra images, teachers, soft labels, CutMix and the cosine schedule."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import codes, patterns, same_weights, save_folder, tiny_cnn, untimed

import unshaken
from unshaken import jobs
from unshaken.methods.clock import Clock
from unshaken.training import batches
from unshaken.training.order import Order

DATA, VAL, EXTRA = patterns(60), patterns(20, seed=1), patterns(200, seed=2)


def train(model=None, data=DATA, **options):
    usual = {"eps": 0.05, "epochs": 2, "batch_size": 20, "val": VAL, "precision": "float32"}
    return unshaken.train(model or tiny_cnn(), data, **usual | options)


def watched(method="fgsm", **changes):
    """A method, and the list to which it adds each of its steps."""
    steps = []
    return unshaken.method(method, **changes).adding(
        lambda s: steps.append(s) or torch.zeros(())
    ), steps


def stop(_):
    raise KeyboardInterrupt


@given(st.integers(2, 300), st.integers(1, 500), st.floats(0.01, 0.99), st.integers(2, 64))
def test_an_epoch_has_each_own_image_once_and_extra_ones_at_their_share(own, extra, share, size):
    order = Order(own, extra, share)
    epochs = [order.of_epoch(0, epoch)[0] for epoch in range(3)]
    for rows in epochs:
        assert rows[rows < own].sort().values.tolist() == [*range(own)]
        for batch in rows.split(order.batch_sizes(size)):
            assert abs(int((batch >= own).sum()) - share * len(batch)) <= 1.5
    every = torch.cat(epochs)
    uses = (every[every >= own] - own).bincount(minlength=extra)
    assert uses.max() - uses.min() <= 1


def test_extra_images_keep_their_labels_and_get_indices_of_their_own():
    method, steps = watched()
    run = train(method=method, extra=EXTRA, extra_share=0.75)
    images, labels = map(torch.cat, zip(DATA, EXTRA, strict=True))
    assert (
        len(steps) == 2 * 12 and steps[0].context.images == 260 and run.config.extra_share == 0.75
    )
    for step in steps:
        assert (step.index >= 60).sum() == 15
        assert torch.equal(step.images["clean"], images[step.index])
        assert torch.equal(step.labels, labels[step.index])


@pytest.mark.parametrize("whole_levels", [True, False])
def test_streamed_extra_images_train_the_same(whole_levels, monkeypatch):
    extra = EXTRA if whole_levels else (EXTRA[0] * 0.9, EXTRA[1])
    resident = train(extra=extra, augment="crop-flip")
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    assert same_weights(train(extra=extra, augment="crop-flip").model, resident.model)


def test_copies_of_validation_and_test_images_among_the_extra_ones_are_left_out(npz, capsys):
    with np.load(npz) as arrays:
        own, test = (
            [torch.from_numpy(arrays[f"{k}_{s}"]) for k in "xy"] for s in ("train", "test")
        )
    run = train(
        data=npz, val=30, extra=[*map(torch.cat, zip(own, test, EXTRA, strict=True))], out="a"
    )
    assert "70 extra images are left out" in capsys.readouterr().err
    options = {"eps": 0.05, "suite": "fgsm"}
    assert "not-a-test-set" not in codes(unshaken.evaluate(run.model, npz, **options))
    assert "not-a-test-set" in codes(unshaken.evaluate(run.model, EXTRA, **options))


def test_a_generated_set_is_read_by_the_command_and_must_not_change(command, npz):
    def save(images, labels):
        np.savez("made.npz", image=(images * 255).round().byte().permute(0, 2, 3, 1), label=labels)

    save(*EXTRA)
    options = {"data": npz, "val": 30, "extra": "made.npz"}
    with pytest.raises(KeyboardInterrupt):
        train("small-cnn", out="a", callbacks=stop, **options)
    save(*patterns(200, seed=3))
    assert "differs in: extra" in command("resume a")[2]
    save(*EXTRA)
    Path("made.npz").rename("moved.npz")
    assert command("resume a --extra moved.npz")[0] == 0
    whole = train("small-cnn", **options | {"extra": "moved.npz"})
    assert same_weights(unshaken.load("a"), whole.model)


@pytest.mark.parametrize("augment", ["flip", "resized-crop"])
def test_an_extra_folder_is_numbered_like_the_data(augment):
    save_folder("own", *patterns(30, 3), names="abc")
    images, labels = patterns(30, 3, seed=2)
    save_folder("more", images[labels == 2], labels[labels == 2], names="abc")
    method, steps = watched()
    train(tiny_cnn(3), "own", val=6, extra="more", method=method, augment=augment)
    assert {*torch.cat([step.labels[step.index >= 30] for step in steps]).tolist()} == {2}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra_share": 0.5}, "Give those as extra"),
        ({"extra": patterns(20, shape=(3, 6, 6))}, "the extra images have"),
        ({"extra": patterns(24, 12)}, "extra images have 12 classes"),
        ({"teacher": tiny_cnn(shape=(1, 8, 8))}, "takes grey images"),
        ({"teacher": 3j}, "must be an nn.Module"),
        ({"extra": VAL}, "All of the extra images"),
        ({"method": "rslad"}, "learns from a teacher"),
        ({"teacher": tiny_cnn(4)}, "teacher: It has 4 classes"),
        ({"teacher": "resnet18"}, "teacher: resnet18 is an untrained network"),
        ({"teacher_weights": "w.pt"}, "as teacher"),
        ({"data": (DATA[0], torch.rand(60, 10))}, "row 0 is not probabilities"),
    ],
)
def test_bad_input_is_refused_by_its_cause(options, cause):
    with pytest.raises(unshaken.InputError, match=cause):
        train(**options)


def test_a_teachers_probabilities_replace_their_share_of_the_labels(victim):
    teacher, (method, steps) = copy.deepcopy(victim[0]).train(), watched(teacher_share=0.6)
    train(method=method, teacher=teacher)
    assert teacher.training and same_weights(teacher, victim[0])
    for step in steps:
        targets = 0.4 * F.one_hot(step.labels, 10) + 0.6 * victim[0](step.images["clean"]).softmax(
            1
        )
        assert_close(
            step.loss, -(targets * step.logits("adversarial").log_softmax(1)).sum(1).mean()
        )


def test_a_teacher_of_another_size_and_class_order_teaches_the_right_classes():
    images, labels = patterns(150, 3, shape=(3, 16, 16))
    save_folder("large", images, labels, names="cab")
    train("small-cnn", "large", val=9, epochs=4, out="teacher")
    save_folder("small", images[labels < 2], labels[labels < 2], names="cab")
    method, steps = watched()
    run = train("small-cnn", "small", val=6, image_size=12, teacher="teacher", method=method)
    assert run.config.teacher == str(Path("teacher").resolve())
    assert all(torch.equal(step.teacher_logits.argmax(1), step.labels) for step in steps)


def test_a_student_has_seen_what_its_teacher_has():
    student = train(teacher=train(data=EXTRA).model).model
    assert "not-a-test-set" in codes(unshaken.evaluate(student, EXTRA, eps=0.05, suite="fgsm"))


def test_resuming_runs_a_teachers_code_only_if_it_is_named_again(command, npz):
    Path("big.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 10))"
    )
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)).state_dict(), "big.pt")
    options = {"data": npz, "val": 30, "teacher": "big.py:build", "teacher_weights": "big.pt"}
    with pytest.raises(KeyboardInterrupt):
        train("small-cnn", out="a", callbacks=stop, **options)
    assert "Pass the teacher again" in command("resume a")[2]
    assert command("resume a --teacher big.py:build")[0] == 0
    assert untimed(unshaken.resume("a").history) == untimed(train("small-cnn", **options).history)


def test_soft_labels_are_fitted_and_their_likeliest_class_is_judged():
    soft = 0.7 * F.one_hot(DATA[1]) + 0.3 * F.one_hot((DATA[1] + 1) % 10)
    method, steps = watched()
    run = train(data=(DATA[0], soft.numpy()), method=method, extra=EXTRA)
    every = torch.cat([soft, F.one_hot(EXTRA[1])])
    for step in steps:
        log_p = step.logits("adversarial").log_softmax(1)
        assert_close(step.loss, -(every[step.index] * log_p).sum(1).mean())
    result = unshaken.evaluate(run.model, (DATA[0], soft), eps=0)
    assert torch.equal(result.labels, DATA[1])


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_cutmix_mixes_labels_by_the_area_that_it_pastes(share):
    labels, (method, steps) = torch.arange(400) % 10, watched(mixing={"share": share})
    images = (labels / 10).view(-1, 1, 1, 1).expand(-1, 3, 8, 12)  # each class has its own grey
    unshaken.Trainer(tiny_cnn(shape=(3, 8, 12)), method, eps=0.01, batches=1).step(images, labels)
    areas = F.one_hot((steps[0].images["clean"] * 10).round().long(), 10).float().mean((1, 2, 3))
    assert_close(steps[0].targets, areas)
    # A side s, cut by the edges, keeps s - s^2 / 4 on average, and s^2 is uniform.
    pasted = 1 - areas[torch.arange(400), labels]
    assert pasted.mean() == pytest.approx(share * (1 / 2 - 1 / 5 + 1 / 48), abs=0.03)


def test_the_cosine_schedule_is_pytorchs():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 15, 0.1)
    ours, clock = unshaken.parts.Cosine(peak=0.25, floor=0.1), Clock(4, 5)
    for step in range(20):
        assert ours.at(clock) == pytest.approx(step / 5 if step < 5 else theirs.get_last_lr()[0])
        clock.tick()
        if step >= 5:
            optimiser.step()
            theirs.step()


@pytest.mark.parametrize("form", ["softmax", "script", "frozen", "sigmoid"])
def test_any_form_of_a_teacher_gives_the_same_probabilities(form):
    plain, (method, steps) = tiny_cnn(1 if form == "sigmoid" else 2).eval(), watched()
    teacher = {
        "softmax": lambda: nn.Sequential(plain, nn.Softmax(1)),
        "sigmoid": lambda: nn.Sequential(plain, nn.Sigmoid()),
        "script": lambda: torch.jit.script(plain),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(plain)),
    }[form]()
    phases = [{"start": 0}, {"start": 0.5, "image_size": 6}]
    train("quick-resnet-4", patterns(60, 2), val=6, teacher=teacher, method=method, phases=phases)
    unshaken.Trainer(tiny_cnn(2), method, eps=0.1, batches=1, teacher=teacher).step(*patterns(8, 2))
    for step in steps[0], steps[-1]:
        logits = plain(step.images["clean"])
        expected = F.pad(logits, (2 - logits.shape[1], 0)).softmax(1)
        assert_close(step.teacher_logits.softmax(1), expected)


def test_a_teacher_may_move_but_not_change(command, npz):
    options = {"data": npz, "val": 30}
    for seed in 0, 1:
        train("small-cnn", out=f"teacher-{seed}", seed=seed, **options)
    with pytest.raises(KeyboardInterrupt):
        train("small-cnn", out="a", callbacks=stop, teacher="teacher-0", **options)
    Path("teacher-0").rename("moved")
    assert "differs in: teacher" in command("resume a --teacher teacher-1")[2]
    with pytest.raises(unshaken.InputError, match="differs in: teacher"):
        train("small-cnn", out="a", **options)
    assert command("resume a --teacher moved")[0] == 0


def test_a_flag_that_replaces_the_teacher_drops_its_weights():
    file = {"teacher": "small-cnn", "teacher_weights": "old.pt"}
    assert jobs._merge(file, {"teacher": "runs/new"}) == {"teacher": "runs/new"}
