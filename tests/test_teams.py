"""Training and evaluation across real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from toys import untimed

from unshaken.runs import RunFolder, files
from unshaken.training.presets import PRESETS

MEMBER = str(Path(__file__).with_name("team_member.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
UNSHAKEN = [sys.executable, "-m", "unshaken"]
LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TRAIN = (
    "train --data toy.npz --eps 0.1 --method at-te --epochs 4 --batch-size 32 --suite quick --json"
)
# The process that a file names dies once, in the middle of an epoch.
MORTAL = """
import os, pathlib, unshaken, toys
step = unshaken.Trainer.step
def mortal_step(trainer, *batch):
    if trainer.clock.step == 22 and os.path.exists(doom := "doom-" + os.environ.get("RANK", "")):
        os.remove(doom)
        os.kill(os.getpid(), 9)
    return step(trainer, *batch)
unshaken.Trainer.step = mortal_step
build = toys.tiny_cnn
"""
OWN = [*TRAIN.split(), "--model", "mortal.py:build", "--checkpoint-minutes", "1e-9"]


def start(*arguments, folder="."):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parent)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, env=environment, cwd=folder, **pipes)


def finish(process, code=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == code, err
    return out, err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcome(folder):
    weights = {path.name: path.read_bytes() for path in Path(folder).glob("[bl]*.safetensors")}
    return weights, untimed(RunFolder(folder).history())


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """The results of one process, and of two torchrun nodes with a process each."""
    folder = tmp_path_factory.mktemp("team")
    launcher = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [start(*launcher, f"--node-rank={n}", MEMBER, "team", folder=folder) for n in (0, 1)]
    for process in *nodes, start(sys.executable, MEMBER, "alone", folder=folder):
        finish(process)
    return [torch.load(folder / f"{name}.pt") for name in ("alone-0", "team-0", "team-1")]


@pytest.mark.xdist_group("members")
@pytest.mark.parametrize("method", PRESETS)
def test_two_processes_match_one(method, members):
    alone, leader, other = (results[method] for results in members)
    assert_close(leader[1:], alone[1:], rtol=1e-6, atol=1e-8)
    assert_close(untimed(leader[0]), untimed(alone[0]), rtol=1e-5, atol=1e-6, check_dtype=False)
    assert_close(other[1], leader[1], rtol=0, atol=0)
    assert other[2] == []  # only the leader calls back


@pytest.mark.xdist_group("members")
def test_all_processes_hold_the_same_statistics_under_a_time_limit(members):
    assert_close(members[1]["batch norm"], members[2]["batch norm"], rtol=0, atol=0)


@pytest.mark.xdist_group("members")
def test_evaluation_counts_each_image_once(members):
    alone, leader, other = (results["evaluation"] for results in members)
    assert torch.equal(alone[0], leader[0]) and torch.equal(alone[0], other[0])
    assert 0.1 < alone[1] == leader[1] == other[1] < 0.9
    assert (leader[2], other[2]) == (135, 0)


def test_when_a_process_dies_the_job_ends_and_goes_on_in_any_way(npz):
    Path("mortal.py").write_text(MORTAL)
    out, err = finish(start(*UNSHAKEN, *OWN, "--devices", "2", "--out", "whole"))
    assert json.loads(out)["count"] == 40 and err.count("epoch   4") == 1

    Path("doom-0").touch()
    launcher = [*TORCHRUN, "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    nodes = [start(*launcher, "-m", "unshaken", *OWN) for _ in range(2)]
    out, err = map("".join, zip(*map(finish, nodes), strict=True))
    # If torchrun restarts the job after it has finished, the verdict is printed again.
    assert {json.loads(line)["count"] for line in out.splitlines()} == {40}
    assert "Continuing from step 4 of epoch 3" in err
    assert outcome("runs/toy-at-te") == outcome("whole") and len(list(Path("runs").iterdir())) == 1

    Path("doom-1").touch()
    _, err = finish(start(*UNSHAKEN, *OWN, "--devices", "2", "--out", "run"), code=1)
    assert (
        "Lost contact" in err and "Process 1 ended with code -9" in err and "Traceback" not in err
    )
    out, _ = finish(start(*UNSHAKEN, "resume", "run", "--model", "mortal.py:build", "--json"))
    history = RunFolder("run").history()
    assert (
        untimed(history[:2]) == outcome("whole")[1][:2] and json.loads(out)["clean_accuracy"] > 0.9
    )
    counts = [row["train_accuracy"] * 270 for row in history]
    assert counts == pytest.approx([round(count) for count in counts]) and max(counts) <= 270


def test_a_signal_to_one_process_saves_for_all_and_bad_input_is_said_once(npz):
    process = start(*UNSHAKEN, *TRAIN.split(), "--epochs", "999", "--devices", "2", "--out", "run")
    while not Path("run/metrics.csv").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    _, err = finish(process, code=143)
    assert err.endswith("To continue: unshaken resume run --devices 2\n")
    assert len(files.read_tree(RunFolder("run").state)["trainer"]["diagnostics"]) == 2
    _, err = finish(start(*UNSHAKEN, *TRAIN.split(), "--devices", "2", "--out", "run"), code=2)
    assert err.count("differs in: epochs") == 1 and len(err) < 200
