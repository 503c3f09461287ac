"""Which images give a verdict: samples, hold-outs, splits, and the order of the classes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from toys import codes, patterns, save_folder, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.data import open_data
from unshaken.data.sampling import in_proportion
from unshaken.runs import RunFolder

QUICK = {"eps": 0.01, "epochs": 1, "progress": False}
TRAIN = "train --data d.npz --eps 0.01 --epochs 1 --suite fgsm --out run --json"


def nearest_pattern(classes, order=None):
    """A linear model whose output k is the pattern order[k]."""
    images, labels = patterns(classes, classes, noise=0)
    centres = images[labels.argsort()][order or [*range(classes)]].flatten(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, classes)).eval()
    model[1].weight.data, model[1].bias.data = centres, -centres.square().sum(1) / 2
    return model


def sorted_patterns(count, classes):
    images, labels = patterns(count, classes)
    return images[labels.argsort(stable=True)], labels.sort().values


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.integers(1, 200))
def test_a_sample_has_each_class_within_one_image_of_its_share(labels, count):
    labels, count = torch.tensor(labels), min(count, len(labels))
    rows = in_proportion(labels, count)
    assert len(rows.unique()) == count
    shares = labels.bincount(minlength=6) * count / len(labels)
    assert (labels[rows].bincount(minlength=6) - shares).abs().max() <= 1


def test_a_sample_does_not_lock_on_to_a_period_in_the_data():
    rows = in_proportion(torch.zeros(1000, dtype=torch.long), 100)
    assert (rows % 10).bincount().max() < 20 and (rows // 250).bincount().min() > 15


@pytest.mark.parametrize("form", ["arrays", "npz", "dataset", "loader", "folder"])
def test_a_limit_on_sorted_data_gives_the_whole_sets_figure(form):
    images, labels = sorted_patterns(400, 4)
    np.savez("d.npz", x=images, y=labels)
    save_folder("folder", images, labels)
    dataset = TensorDataset(images, labels)
    data = {"arrays": (images, labels), "npz": "d.npz", "dataset": dataset, "folder": "folder"}
    knows_one_class = nearest_pattern(4, [0, 2, 3, 1])
    result = unshaken.evaluate(
        knows_one_class, data.get(form, DataLoader(dataset, 64)), eps=0.01, limit=100
    )
    assert result.robust_accuracy == 0.25 and "sampled in proportion out of 400" in str(result)
    assert torch.equal(labels[result.data["indices"]], result.labels)
    assert torch.equal(images[result.data["indices"]][~result.robust][-1], result.adversarial[-1])


def test_the_first_images_can_be_asked_for_and_are_void_if_they_are_skewed():
    fair = unshaken.evaluate(nearest_pattern(4), patterns(400, 4), eps=0.01, first=50)
    assert fair.data["indices"] == [*range(50)] and fair.findings == []
    skewed = unshaken.evaluate(nearest_pattern(4), sorted_patterns(400, 4), eps=0.01, first=150)
    assert codes(skewed) == ["skewed-sample", "untested-classes"] and skewed.unmet(robust=0.5)


@pytest.mark.parametrize(("balanced", "accuracy"), [("true", 50), ("false", 100)])
def test_a_study_samples_its_hold_out_too(balanced, accuracy):
    labels = torch.arange(400) // 200  # nothing to learn, and a network that always answers 0
    np.savez("d.npz", x=torch.rand(400, 1, 2, 2), y=labels)
    Path("net.py").write_text(
        "from torch import nn\ndef build():\n    net = nn.Linear(4, 2)\n"
        "    net.bias.data[0] = 99\n    return nn.Sequential(nn.Flatten(), net)\n"
    )
    Path("s.yaml").write_text(
        "settings: {data: d.npz, model: 'net.py:build', eps: 0.01, epochs: 1}\n"
        f"columns: {{Clean: {{limit: 20, balanced: {balanced}}}}}"
    )
    assert unshaken.reproduce("s.yaml", progress=False).cells[0]["mean"] == accuracy


@pytest.mark.parametrize(
    "labels",
    [[0] * 396 + [1] * 4, [label for label in range(60) for _ in range(3)]],
    ids=["a rare class", "many small classes"],
)
def test_the_hold_out_tests_every_class(labels, command):
    np.savez("d.npz", x=torch.rand(len(labels), 1, 4, 4), y=labels)
    code, out, _ = command(TRAIN)
    assert code == 0 and set(json.loads(out)["labels"]) == set(labels)
    rows = RunFolder("run").split_rows(torch.tensor(labels))
    assert {labels[row] for row in rows["train"]} == set(labels)
    quarters = [{4 * labels[row] // len({*labels}) for row in rows[n]} for n in ("val", "train")]
    assert quarters[0] == quarters[1]


def test_a_class_that_cannot_be_tested_is_named(command):
    np.savez("d.npz", x=torch.rand(41, 1, 4, 4), y=[0, 1] * 20 + [2])
    assert "untested-classes" in json.loads(command(TRAIN)[1])["finding_codes"]


@pytest.mark.parametrize("form", ["arrays", "files of two formats"])
def test_copies_of_an_image_stay_on_one_side(form, command):
    images, labels = patterns(60, 3)
    np.savez("d.npz", x=images.repeat(2, 1, 1, 1), y=labels.repeat(2))
    save_folder("folder", images, labels)
    save_folder("folder", images, labels, suffix="bmp")
    data = "d.npz" if form == "arrays" else "folder"
    code, out, _ = command(TRAIN.replace("d.npz", data))
    assert code == 0 and "not-a-test-set" not in json.loads(out)["finding_codes"]
    pixels = open_data(data).training().tensor()
    rows = RunFolder("run").split_rows(labels)
    sides = [{pixels[row].numpy().tobytes() for row in each} for each in rows.values()]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 60


@pytest.mark.parametrize(
    ("heading", "training", "testing"),
    [
        ("data set", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("stage", "train", "hold-out"),
        ("", "TRAIN", "val"),
        ("is_train", "1", "0"),
        ("is_valid", "False", "True"),
        ("is_test", "N", "Y"),
        ("is_test", "", "1"),
        ("is_test", "NaN", "x"),
        ("is_train", "1.0", "0.0"),
        ("istrain", "1", "0"),
        ("InTestSet", "f", "t"),
        ("is_training_img", "1", "0"),
        ("held out", "no", "yes"),
        ("fold", "train", "heldout"),
        ("fold", "trn", "tst"),
        ("fold", "tr", "te"),
        ("split", "TR", "Held-out"),
        ("folder", "seg_train", "seg_test"),
    ],
)
def test_a_column_of_splits_is_found_under_any_heading(heading, training, testing):
    source = open_data(listed({heading: [training] * 8 + [testing] * 2}))
    assert (len(source.training()), len(source.testing())) == (8, 2)
    held_out = {Path(path).resolve() for path in source.testing().paths}
    assert held_out == {file.resolve() for file in sorted(Path("p").rglob("*.png"))[8:]}


def listed(columns):
    save_folder("p", *patterns(10, 2))
    files = sorted(Path("p").rglob("*.png"))
    rows = zip(map(str, files), (f.parent.name for f in files), *columns.values(), strict=True)
    Path("list.csv").write_text("\n".join(map(",".join, [("path", "label", *columns), *rows])))
    return "list.csv"


def test_other_columns_are_not_taken_for_splits():
    others = {"vehicle": ["train", "bus"] * 5, "note": [f"test {n}" for n in range(10)]}
    others |= {
        "pcr_test": ["0", "1"] * 5,
        "test_result": ["yes", "no"] * 5,
        "has_train": ["1", "0"] * 5,
        "source": ["field", "test rig"] * 5,
        "method": ["scan", "blood test"] * 5,
        "language": ["tr", "te", "en", "de", "fr"] * 2,
        "test": ["pcr", "antigen", "culture", "smear", "none"] * 2,
        "fold": [*"01234"] * 2,
        "is_valid": ["1", "1.0"] * 5,
    }
    assert set(open_data(listed(others)).splits) == {"all"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": ["train", "test"] * 5, "b": ["test", "train"] * 5}, "a, b name different splits"),
        ({"a": ["train"] * 8 + ["test", "spare"]}, "line 11.*not 'spare'"),
        ({"is_valid": ["1"] * 9 + ["0"]}, "validation images, or sound ones"),
        ({"is_test": ["ja", "nein"] * 5}, "'ja' is not a flag"),
        ({"test": ["0", "1"] * 4 + ["0", "?"]}, r"'\?' is not a flag"),
        ({"is_test": ["0", "1"] * 4 + ["0", ""]}, "blank cells"),
        ({"is_train": ["", "0"] * 5}, "blank cells"),
        ({"train_test": ["0", "1"] * 5}, "may mark a split"),
        ({"data_split": ["a", "b"] * 5}, "may mark a split"),
        ({"is_test_positive": ["0", "1"] * 5}, "may mark a split"),
        ({"fold": ["train", "unseen"] * 5}, "line 3.*not 'unseen'"),
        ({"fold": [*"012345678", "test"]}, "line 2.*not '0'"),
        ({"a": ["", "test"] * 5}, "line 2.*not ''"),
        ({"a": ["train", ""] * 5}, "line 3.*not ''"),
    ],
)
def test_an_ambiguous_column_of_splits_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        open_data(listed(columns))


def test_split_folders_may_have_longer_names_and_classes_may_too():
    save_folder("a/seg_train", *patterns(8, 2))
    save_folder("a/seg_test", *patterns(4, 2))
    assert len(open_data("a").testing()) == 4
    save_folder("b", *patterns(8, 2), names=["bullet_train", "test_tube"])
    assert open_data("b").testing().class_names == ("bullet_train", "test_tube")


NUMBERS = [*range(23)]
AS_TEXT = sorted(NUMBERS, key=str)


@pytest.mark.parametrize("order", [NUMBERS, AS_TEXT])
def test_numbered_folders_are_read_in_the_models_order(order):
    save_folder("folder", *patterns(69, 23))
    result = unshaken.evaluate(nearest_pattern(23, order), "folder", eps=0.01, limit=5)
    assert result.clean_accuracy == 1


def test_an_order_that_the_model_does_not_show_must_be_given():
    save_folder("folder", *patterns(69, 23))
    dataset = ImageFolder("folder", v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)]))
    with pytest.raises(InputError, match=r"number-order.*text-order"):
        unshaken.evaluate(tiny_cnn(23), "folder", eps=0)
    for order, expected in ("text-order", dataset.targets), ("number-order", None):
        labels = unshaken.evaluate(tiny_cnn(23), "folder", eps=0, labels=order).labels.tolist()
        assert labels == (expected or [int(dataset.classes[n]) for n in dataset.targets])


def test_fine_tuning_keeps_the_order_of_ones_own_head():
    images, labels = patterns(230, 23)
    save_folder("folder", images, labels)
    run = unshaken.train(nearest_pattern(23, AS_TEXT), "folder", **QUICK, lr=1e-6, test=23, out="a")
    assert run.history[0]["val_clean_accuracy"] == 1
    assert (
        unshaken.evaluate(
            unshaken.load("a", model=run.model), (images, labels), eps=0
        ).clean_accuracy
        == 1
    )


def test_our_own_output_is_never_data(command, monkeypatch):
    save_folder("photos", *patterns(60, 2), names=["ants", "bees"])
    monkeypatch.chdir("photos")
    before = open_data(".").training().digest()
    for line in [
        "train --data . --eps 0.3 --epochs 1 --suite fgsm",
        "eval runs/photos-fast --suite fgsm --out audit --png",
        "attack runs/photos-fast ants --attack fgsm",
        "attack runs/photos-fast ants --attack fgsm --out bees/attacked",
        "export runs/photos-fast --out model.safetensors",
        "report runs/photos-fast --out table.tex",
        "resume runs/photos-fast",
    ]:
        assert command(line)[0] == 0, line
    assert open_data(".").training().digest() == before
    assert len(unshaken.predict("runs/photos-fast", "adversarial")) == 30
    shutil.move("adversarial", "../attacked/ants")
    assert len(open_data("../attacked").testing()) == 30


@pytest.mark.parametrize("form", ["arrays", "sampled loader", "folder"])
def test_a_steps_index_points_into_the_callers_data(form):
    images, labels = sorted_patterns(120, 3) if form == "folder" else patterns(120, 3)
    save_folder("folder", images, labels)
    sampler = SubsetRandomSampler(range(20, 120))
    data = {"arrays": (images, labels), "folder": "folder"}
    data["sampled loader"] = DataLoader(TensorDataset(images, labels), 16, sampler=sampler)
    agree = []

    def check(step):
        agree.append(torch.equal(images[step.index], step.images["clean"]))
        return torch.zeros(())

    method = unshaken.method("at-te", attack={"steps": 1}).adding(check)
    unshaken.train(tiny_cnn(3), data[form], method=method, test=10, limit=64, **QUICK)
    assert agree and all(agree)
