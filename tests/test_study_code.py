"""A study's rows follow all that the user's code imports and reads, and nothing else."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import unshaken
from unshaken.config import StudyOptions
from unshaken.models.weights import read_weights
from unshaken.studies.format import read_study
from unshaken.studies.study_plan import StudyPlan
from unshaken.user_code import forget_modules, import_object, portable

HEAD = """
import importlib, json, os, pathlib, sys
from torch import nn
HERE = pathlib.Path(__file__).parent
def net(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.Linear(width, 10))
"""
LIB = "sys.path.append(str(HERE / 'lib'))\n"
BUILD = "\ndef build(): return net(WIDTH)\n"


@pytest.fixture(autouse=True)
def _clean_imports():
    yield
    forget_modules()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def study(*models):
    rows = ", ".join(f"R{n}: {{model: '{model}:build'}}" for n, model in enumerate(models))
    settings = "settings: {data: toy.npz, eps: 0.01, epochs: 1}\ncolumns: {Clean: }"
    write("s.yaml", f"{settings}\nrows: {{{rows}}}")


def keys(**options):
    return [run.key for run in StudyPlan(read_study("s.yaml"), StudyOptions(**options)).trainings]


def widths():
    assert not unshaken.reproduce("s.yaml", out="out", progress=False).failures
    files = (f"out/runs/{key}/best.safetensors" for key in keys())
    return [len(read_weights(file).tensors["1.bias"]) for file in files]


@pytest.mark.parametrize(
    ("code", "file", "text"),
    [
        (LIB + "from sizes import WIDTH", "lib/sizes.py", "WIDTH = {}"),
        (LIB + "WIDTH = importlib.import_module('si' + 'zes').WIDTH", "lib/sizes.py", "WIDTH = {}"),
        ("from space import sizes\nWIDTH = sizes.WIDTH", "space/sizes.py", "WIDTH = {}"),
        ("WIDTH = json.loads((HERE / 'conf' / 'net.json').read_text())", "conf/net.json", "{}"),
        ("from reader import WIDTH", "conf/width", "{}"),
    ],
)
def test_a_row_is_trained_again_with_what_its_code_now_finds(code, file, text, npz):
    write("code/reader.py", "WIDTH = int(open(__file__[:-9] + 'conf/width').read())")
    write("code/net.py", HEAD + code + BUILD)
    study("code/net.py")
    for width in 8, 2:
        write(f"code/{file}", text.format(width))
        assert widths() == [width]


def test_an_import_in_forward_counts_and_is_loaded_again(npz):
    forward = "class Net(nn.Module):\n def forward(self, x):\n  import late\n  return late.GAIN\n"
    write("net.py", HEAD + LIB + forward + "build = Net()")
    study("net.py")
    seen = set()
    for gain in 1, 2:
        write("lib/late.py", f"GAIN = {gain}")
        seen.update(keys())
        assert import_object("net.py:build", nn.Module)(None) == gain
        seen.update(keys())
    assert len(seen) == 2


def test_weights_that_compiled_code_reads_count(npz):
    load = "from safetensors.torch import load_file\nload_file(HERE / 'w' / 'a.safetensors')"
    write("net.py", HEAD + load + "\nWIDTH = 2" + BUILD)
    study("net.py")
    Path("w").mkdir()
    save_file({"a": torch.zeros(1)}, "w/a.safetensors")
    before = keys()
    save_file({"a": torch.ones(1)}, "w/a.safetensors")
    assert keys() != before


def test_rows_keep_their_own_modules_of_one_name(npz):
    for name, width in ("a", 3), ("b", 5):
        write(f"lib{name}/sizes.py", f"WIDTH = {width}")
        path = LIB.replace("lib", f"lib{name}")
        write(f"{name}.py", HEAD + path + "from sizes import WIDTH" + BUILD)
    study("a.py", "b.py")
    assert widths() == [3, 5]
    assert keys(only=["R1"]) == keys()[1:]


def test_logs_and_the_caches_of_libraries_do_not_count(npz):
    log = "with open('log.txt', 'a') as log: log.write('built')\n"
    write("net.py", HEAD + log + "import matplotlib.pyplot, timm\nWIDTH = 2" + BUILD)
    study("net.py")
    search, state = [*sys.path], torch.get_rng_state()
    assert keys() == keys()
    assert sys.path == search and torch.equal(torch.get_rng_state(), state)


def test_code_may_lie_in_the_home_folder(npz, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(home := Path("home").resolve()))
    assert portable("~/net.py:build") == f"{home / 'net.py'}:build"
    study("~/net.py")
    for width in 4, 12:
        write("home/net.py", HEAD + f"WIDTH = {width}" + BUILD)
        assert widths() == [width]
