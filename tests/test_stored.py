"""What earlier releases wrote keeps opening. The files in stored/ are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from toys import patterns, tiny_cnn

import unshaken
from unshaken.config import FORMAT
from unshaken.runs import RunFolder

STORED = Path(__file__).parent / "stored"
FORMATS = (1, 2, 3)
TEST = patterns(12, 3, shape=(1, 2, 2), seed=1)


def verdict_of(folder):
    return json.loads(Path(folder, "evaluation.json").read_text())


@pytest.mark.parametrize("version", FORMATS)
def test_a_finished_run_gives_its_trained_model_and_a_report(version):
    shutil.copytree(STORED / f"format-{version}/finished", "run")
    model = unshaken.load("run", model=None if version == 1 else tiny_cnn(3, (1, 2, 2)))
    images, labels = patterns(12, 3, shape=(1, 2, 2), noise=0)
    assert model(images).argmax(1).tolist() == labels.tolist()
    assert f"{verdict_of('run')['robust_accuracy']:.1%}" in unshaken.report("run").read_text(
        "utf-8"
    )


def test_a_finished_run_of_format_1_gives_its_very_logits():
    shutil.copytree(STORED / "format-1/finished", "run")
    logits = unshaken.load("run")(torch.full((1, 1, 2, 2), 0.5))
    assert logits[0].tolist() == pytest.approx([-0.4030, -0.0317, 0.9273], abs=1e-3)
    assert len(unshaken.resume("run").history) == 4
    assert "83.3%" in unshaken.report("run").read_text()


@pytest.mark.parametrize("version", FORMATS)
def test_an_unfinished_run_resumes(version):
    shutil.copytree(STORED / f"format-{version}/unfinished", "run")
    before = RunFolder("run").history()
    run = unshaken.resume("run", model=tiny_cnn(seed=3), data=patterns(200))
    assert run.history[:2] == before and [row["epoch"] for row in run.history] == [1, 2, 3, 4]
    assert run.history[2]["train_accuracy"] > 0.9 and RunFolder("run").config().format == FORMAT
    assert run.history[-1]["val_clean_accuracy"] > 0.9


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("limit", [None, 5])
def test_a_run_still_knows_its_training_images(version, limit):
    shutil.copytree(STORED / f"format-{version}/unfinished", "run")
    options = {"network": tiny_cnn(), "suite": "fgsm", "limit": limit}
    result = unshaken.evaluate("run", patterns(200), **options)
    assert f"Not a test set: {limit or 200} of" in " ".join(result.findings)


@pytest.mark.parametrize("version", FORMATS[1:])
def test_an_export_brings_its_preprocessing_and_classes(version):
    weights = STORED / f"format-{version}/export.safetensors"
    expected = verdict_of(STORED / f"format-{version}/finished")
    result = unshaken.evaluate(
        tiny_cnn(3, (1, 2, 2)), TEST, weights=weights, eps=0.05, suite="quick"
    )
    assert result.margin.tolist() == pytest.approx(expected["margin"], abs=1e-3)
    assert result.data["class_names"] == ("a", "b", "c")
