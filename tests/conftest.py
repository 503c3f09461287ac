import subprocess
import sys
from pathlib import Path

import fake_gpu
import numpy as np
import pytest
import torch
from hypothesis import settings
from toys import patterns, tiny_cnn

import unshaken
from unshaken import cli
from unshaken.models import hubs

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the toys are too small to share out
hubs._cap_timeout()  # the tests also call the hubs' own libraries


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=10, help="how often test_kills.py kills a run")
    parser.addoption("--fake-gpu", action="store_true", help="for the tests marked gpu")


def pytest_configure(config):
    if config.getoption("--fake-gpu"):
        fake_gpu.install()


@pytest.fixture
def gpu(request):
    """Return the device name of a real GPU, or of the fake one under --fake-gpu."""
    if request.config.getoption("--fake-gpu"):
        return fake_gpu.NAME
    return "cuda" if torch.cuda.is_available() else pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def victim():
    """A trained toy and test data, on which eps 0.1 breaks about half of the images."""
    data = patterns(600, noise=0.4)
    options = {"method": "at", "eps": 0.05, "epochs": 4, "precision": "float32", "progress": False}
    return unshaken.train(tiny_cnn(), data, **options).model, *patterns(120, seed=1, noise=0.4)


@pytest.fixture
def npz(tmp_path):
    (x_train, y_train), (x_test, y_test) = patterns(300), patterns(40, seed=1)
    np.savez(tmp_path / "toy.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return tmp_path / "toy.npz"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process. Returns the exit code, stdout and stderr."""

    def run(line):
        monkeypatch.setattr(
            sys, "argv", ["unshaken", *(line.split() if type(line) is str else line)]
        )
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """A folder with cifar10.npz and mnist.npz."""
    if not (SHARED / "reference").is_dir():
        pytest.skip("the full data sets and reference models are not in ../shared")
    data = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, "-B", SHARED / "data/unpack.py", data], check=True)
    return data


@pytest.fixture(scope="session")
def reference_case(real_data):
    """Loads a published model with AutoAttack's verdicts on it."""
    sys.path.insert(0, str(SHARED / "reference"))
    import cases

    return lambda name: cases.load(name, real_data)
