"""Stored work is reused only while it is still the same work, and nothing of the user's is lost."""

import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import Around, patterns, same_weights, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.methods.presets import PRESETS
from unshaken.models.weights import read_weights
from unshaken.runs import RunFolder, files
from unshaken.studies import study_plan

DATA = patterns(60, 3)
QUICK = {"eps": 0.01, "epochs": 3, "batch_size": 20, "progress": False}


def stop(_):
    raise KeyboardInterrupt


def network(activation=torch.relu, dropout=0.1, momentum=0.1, trains=True):
    linear, norm = nn.Linear(192, 16).requires_grad_(trains), nn.BatchNorm1d(16, momentum=momentum)
    body = nn.Sequential(nn.Flatten(), linear, norm, nn.Dropout(dropout))
    return nn.Sequential(Around(body, after=activation), nn.Linear(16, 3)).train()


@pytest.mark.parametrize(
    "change", [{"activation": torch.tanh}, {"dropout": 0.5}, {"momentum": 0.9}, {"trains": False}]
)
def test_a_changed_network_is_refused_and_the_run_stays_whole(change):
    start = network()
    with pytest.raises(KeyboardInterrupt):
        unshaken.train(start, DATA, **QUICK, out="run", callbacks=stop)
    with pytest.raises(InputError, match="The network has changed"):
        unshaken.resume("run", model=network(**change), data=DATA)
    resumed = unshaken.resume("run", model=network(), data=DATA)
    assert same_weights(resumed.model, unshaken.train(start, DATA, **QUICK).model)
    with pytest.raises(InputError, match="The network has changed"):
        unshaken.load("run", model=network(torch.tanh))


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_network_that_draws_from_python_or_numpy_resumes_to_the_same_bits(generator):
    start = network(lambda features: features * (1 + (generator.random() > 0.5)))
    generator.seed(5)
    expected = generator.random()
    generator.seed(5)
    with pytest.raises(KeyboardInterrupt):
        unshaken.train(start, DATA, **QUICK, out="run", callbacks=stop)
    resumed = unshaken.resume("run", model=start, data=DATA)
    assert same_weights(resumed.model, unshaken.train(start, DATA, **QUICK).model)
    assert generator.random() == expected  # the caller's own sequence goes on


def test_changed_test_images_never_become_the_runs_verdict(command, npz):
    unshaken.train("small-cnn", npz, **QUICK, out="run")  # as if stopped during the verdict
    arrays = dict(np.load(npz))
    np.savez(npz, **arrays | {"x_test": arrays["x_test"][:20], "y_test": arrays["y_test"][:20]})
    code, _, err = command("resume run")
    assert code == 2 and "The test images have changed" in err
    assert json.loads(command("eval run --json")[1])["count"] == 20
    assert not Path("run/evaluation.json").exists()
    np.savez(npz, **arrays)
    assert command("resume run")[0] == 0 and Path("run/evaluation.json").exists()


def test_a_diagnostic_that_is_not_finite_can_be_read_back():
    def odd(step):
        for name, value in ("undefined", math.nan), ("huge", -math.inf):
            step.diagnostics.record(name, torch.tensor(value))
        return torch.zeros(())

    method = unshaken.method("fast").adding(odd)
    unshaken.train(tiny_cnn(3), DATA, method=method, **QUICK, out="run")
    last = RunFolder("run").history()[-1]
    assert math.isnan(last["undefined"]) and last["huge"] == -math.inf and last["epoch"] == 3
    assert unshaken.report("run").exists()


def test_a_diagnostic_cannot_take_over_one_of_our_columns():
    method = unshaken.method("fast").adding(
        lambda step: step.diagnostics.record("loss", step.labels)
    )
    with pytest.raises(InputError, match="column loss of its own"):
        unshaken.train(tiny_cnn(3), DATA, method=method, **QUICK)


def test_a_late_epoch_writes_no_more_than_an_early_one(monkeypatch):
    written = [0]
    for name in "write", "append":

        def counting(path, content, real=getattr(files, name)):  # noqa: B008
            written[-1] += len(content)
            real(path, content)

        monkeypatch.setattr(files, name, counting)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    options = QUICK | {"epochs": 40, "method": "fgsm", "batch_size": 60}
    unshaken.train(tiny_cnn(3), DATA, **options, out="run", callbacks=lambda _: written.append(0))
    sizes = written[2:-1]
    assert max(sizes[20:]) < 1.02 * max(sizes[:10])


@pytest.mark.parametrize("damage", ["torn", "deleted"])
def test_a_run_resumes_whatever_became_of_its_table(damage):
    with pytest.raises(KeyboardInterrupt):
        unshaken.train("small-cnn", DATA, **QUICK, out="run", callbacks=stop)
    for path in Path("run/metrics.csv"), Path("run/state-history.jsonl"):
        path.write_bytes(path.read_bytes() + b"2,0.1")
    assert len(RunFolder("run").history()) == 1
    if damage == "deleted":
        Path("run/metrics.csv").unlink()
    assert unshaken.resume("run", data=DATA).history == RunFolder("run").history()


STUDY = "settings: {data: toy.npz, eps: 0.01, epochs: 1}\ncolumns: {Clean: }\n"


def runs_after(study="s.yaml", **options):
    assert not unshaken.reproduce(study, out="out", progress=False, **options).failures
    return len(list(Path("out/runs").iterdir()))


def test_a_study_trains_again_when_anything_behind_a_row_changes(npz, monkeypatch):
    Path("s.yaml").write_text(STUDY.replace("eps:", "model: 'net.py:build', eps:"))
    Path("net.py").write_text("def build():\n    from parts.blocks import net\n    return net()\n")
    Path("parts").mkdir()
    Path("parts/blocks.py").write_text(
        "import json\nfrom torch import nn\nfrom .sizes import INPUTS\ndef net():\n"
        "    width = json.load(open('width.json')) * INPUTS\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.Linear(width, 10))\n"
    )
    Path("parts/sizes.py").write_text("INPUTS = 1")
    Path("width.json").write_text("2")
    assert runs_after() == runs_after() == 1
    Path("parts/sizes.py").write_text("INPUTS = 3")
    assert runs_after() == 2
    Path("width.json").write_text("4")
    assert runs_after() == 3
    models = (read_weights(p) for p in Path("out").rglob("best.safetensors"))
    assert {len(each.tensors["1.bias"]) for each in models} == {2, 6, 12}
    monkeypatch.setitem(PRESETS, "fast", PRESETS["fast"].but(lr=0.02))
    assert runs_after() == 4
    monkeypatch.setattr(study_plan, "__version__", "99")
    assert runs_after() == runs_after() == 5


@pytest.mark.parametrize("suffix", [".tex", ".csv", ".md"])
def test_a_study_replaces_only_what_it_wrote(suffix, npz):
    Path("s.yaml").write_text(STUDY)
    runs_after()
    Path("out/.s.json").unlink()  # as 0.2.0 left its tables
    runs_after()
    edited = (table := Path("out/s" + suffix)).read_text("utf-8").replace("run", "Ours")
    table.write_text(edited, "utf-8")
    with pytest.raises(InputError, match="is not as this study wrote it"):
        runs_after()
    Path("out/.s.json").unlink()
    table.write_text("my manuscript")
    with pytest.raises(InputError, match="is not as this study wrote it"):
        runs_after()
    assert table.read_text() == "my manuscript"


@pytest.mark.parametrize("part", [{"only": ["No"]}, {"seeds": 1}])
def test_a_part_of_a_study_leaves_the_whole_tables_alone(part, npz):
    Path("s.yaml").write_text(
        STUDY + "seeds: [0, 1]\nrows: {No: {augment: none}, Off: {augment: flip}}"
    )
    whole = unshaken.reproduce("s.yaml", progress=False)
    before = [Path(file).read_bytes() for file in whole.files]
    assert [cell["row"] for cell in whole.cells] == ["No", "Off"]
    assert "-part-" in unshaken.reproduce("s.yaml", progress=False, **part).files[0]
    assert [Path(file).read_bytes() for file in whole.files] == before


def test_names_stay_as_they_are_written(npz):
    rows = "rows: {1: , 1.0: , 010: , null: , 0.10: }\npublished: {010: [5]}\n"
    Path("s.yaml").write_text(STUDY.replace("Clean", "On") + rows)
    plan = unshaken.reproduce("s.yaml", dry_run=True).plan
    assert "rows: 1; 1.0; 010; null; 0.10\n    columns: On" in plan
    Path("s.yaml").write_text(STUDY + "grid: {lr: [0.1, 0.10]}")
    with pytest.raises(InputError, match=r"Two rows are called 'lr 0\.1'"):
        unshaken.reproduce("s.yaml", dry_run=True)
