"""`export`, `predict` and `attack` on picture files."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from toys import Around, patterns, save_folder, tiny_cnn

import unshaken
from unshaken import InputError, TrainingError

NAMES = ["=cat", "dog", "émeu"]
IMAGES, LABELS = patterns(7, 3, seed=1)
WITHOUT_US = """
import json, sys
sys.modules["unshaken"] = None
import onnxruntime, torch
x, notes = torch.load("x.pt"), {"class_names": "", "preprocessing": ""}
program = torch.export.load("model.pt2", extra_files=notes).module()
session = onnxruntime.InferenceSession("model.onnx")
assert notes.items() <= session.get_modelmeta().custom_metadata_map.items()
assert session.get_inputs()[0].shape == ["batch", 3, 8, 8]
both = lambda x: [program(x).tolist(), session.run(None, {"images": x.numpy()})[0].tolist()]
names, steps = json.loads(notes["class_names"]), json.loads(notes["preprocessing"])
print(json.dumps([[both(x), both(x[:1])], names, steps]))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivery")
    save_folder(folder / "data", *patterns(150, 3), NAMES)
    options = {"eps": "4/255", "epochs": 3, "batch_size": 16, "mean": 0.3, "std": [0.2, 0.3, 0.4]}
    return unshaken.train(None, folder / "data", **options, out=folder / "run")


def test_exports_run_without_this_package_at_any_batch_size(trained, command):
    for name in "model.onnx", "model.pt2":
        assert command(f"export {trained.folder} --out {name}")[0] == 0
        assert str(Path(unshaken.__file__).parent).encode() not in Path(name).read_bytes()
    torch.save(IMAGES, "x.pt")
    printed = subprocess.run([sys.executable, "-c", WITHOUT_US], capture_output=True, check=True)
    (whole, single), names, steps = json.loads(printed.stdout)
    assert names == NAMES and (steps["size"], steps["channels"], steps["mean"]) == ([8, 8], 3, None)
    expected = trained.model(IMAGES).detach()
    assert_close(torch.tensor(whole), expected.expand(2, -1, -1), atol=1e-4, rtol=0)
    assert_close(torch.tensor(single), expected[:1].expand(2, -1, -1), atol=1e-4, rtol=0)


def test_exports_come_back_with_their_classes_and_the_same_verdict(trained, command):
    save_folder("few", IMAGES[LABELS > 0], LABELS[LABELS > 0], NAMES)
    for name in "model.pt2", "model.safetensors":
        unshaken.export(trained.folder, name)
    code, _, err = command("eval model.pt2 --data few --eps 0.2")
    assert code == 2 and "--trust" in err
    targets = [trained.folder, "model.pt2 --trust", "small-cnn --weights model.safetensors"]
    lines = (f"eval {target} --data few --eps 0.2 --suite quick --json" for target in targets)
    first, *others = (json.loads(command(line)[1]) for line in lines)
    for other in others:
        assert other["labels"] == first["labels"] and other["robust"] == first["robust"]
        assert other["margin"] == pytest.approx(first["margin"], abs=1e-3)
    Path("cut.pt2").write_bytes(Path("model.pt2").read_bytes()[:999])
    assert "cut.pt2 is cut off" in command("predict cut.pt2 few --trust")[2]


def test_a_config_file_cannot_grant_trust(trained, command, npz):
    unshaken.export(tiny_cnn(), "model.pt2", image_size=8)
    Path("run.yaml").write_text(
        "model: model.pt2\ndata: toy.npz\neps: 0.01\nepochs: 1\nsuite: quick"
    )
    assert command("train --config run.yaml --trust --out a")[0] == 0
    assert "never runs code" in command("eval a")[2]
    Path("run.yaml").write_text("model: model.pt2\ntrust: true")
    assert command("train --config run.yaml")[0] == 2


def test_safetensors_load_into_the_library_that_defines_the_network():
    options = {"eps": 0.01, "epochs": 1, "image_size": 32, "method": "clean"}
    run = unshaken.train("timm:test_resnet.untrained", patterns(20, 2), **options)
    theirs = timm.create_model("test_resnet", num_classes=2).eval()
    theirs.load_state_dict(load_file(unshaken.export(run.model, "model.safetensors")))
    images = torch.rand(2, 3, 32, 32)
    assert_close(theirs((images - 0.5) / 0.5), run.model(images))


def test_nothing_is_overwritten_and_an_export_that_differs_is_not_written(trained):
    Path("mine.pt2").write_text("precious")
    with pytest.raises(InputError, match="--overwrite"):
        unshaken.export(trained.folder, "mine.pt2")
    with pytest.raises(InputError, match="run's own files"):
        unshaken.export(trained.folder, trained.folder / "best.safetensors", overwrite=True)
    noisy = Around(tiny_cnn(), after=lambda logits: logits + torch.randn_like(logits))
    with pytest.raises(TrainingError, match="logits differ"):
        unshaken.export(noisy, "mine.pt2", image_size=8, overwrite=True)
    assert Path("mine.pt2").read_text() == "precious"


def test_predict_labels_files_and_folders(trained, command):
    save_folder("new", IMAGES, LABELS, NAMES)
    Image.open(first := next(Path("new/dog").iterdir())).resize((40, 40)).save("large.JPG")
    code, out, _ = command(f"predict {trained.folder} large.JPG new")
    rows = [line.split("\t") for line in out.splitlines()]
    assert code == 0 and len(rows) == 8 and rows[0][1] == "dog"
    assert all(Path(file).parent.name == name for file, name, _ in rows[1:])
    (answer,) = unshaken.predict(Around(trained.model, after=lambda z: z.softmax(1)), first)
    expected = trained.model(IMAGES[LABELS == 1]).softmax(1)[:, 1]
    assert (expected - answer.probability).abs().min() < 1e-5
    assert "none.png" in command(f"predict {trained.folder} none.png")[2]


@pytest.mark.parametrize(("eps", "fooled"), [("100/255", True), ("1.5/255", False)])
def test_attack_writes_pictures_within_the_budget_and_tells_what_they_do(
    trained, command, eps, fooled
):
    save_folder("new", IMAGES[:2], LABELS[:2], NAMES)
    shutil.copytree("new", "same-names")
    line = f"attack {trained.folder} new same-names --eps {eps} --out adv --json"
    attempts = json.loads(command(line)[1])["attempts"]
    again = unshaken.predict(trained.folder, [attempt["written"] for attempt in attempts])
    assert len(list(Path("adv").glob("*.png"))) == 4
    for attempt, answer in zip(attempts, again, strict=True):
        original, written = (np.array(Image.open(attempt[key]), int) for key in ("file", "written"))
        assert abs(original - written).max() == int(float(eps.partition("/")[0]))
        assert attempt["after"] == answer.name
        assert (answer.name != attempt["before"]) == attempt["fools_model"] == fooled
        assert attempt["written"].endswith("-failed.png") != fooled
    assert ",=cat" not in Path("adv/attempts.csv").read_text() and command(line)[0] == 2


def test_an_attack_on_pictures_need_not_be_hashable():
    @dataclass
    class Brighten:
        share: float

        def __call__(self, model, images, labels, threat):
            return (images + self.share * threat.eps).clamp(0, 1)

    Image.new("RGB", (8, 8)).save("black.png")
    options = {"eps": "4/255", "attack": Brighten(1.0), "image_size": 8}
    (attempt,) = unshaken.attack_pictures(tiny_cnn(3), "black.png", "out", **options)
    assert np.asarray(Image.open(attempt.written)).max() == 4
