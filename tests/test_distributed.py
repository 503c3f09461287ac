"""Training and evaluation across real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from distributed_worker import WITH_BATCH_NORM
from torch.testing import assert_close
from toys import UNDER_LINF, untimed

from unshaken.runs import RunFolder, files

MEMBER = str(Path(__file__).with_name("distributed_worker.py"))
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
# Each process stays busy by itself, and exchanges no message.
BUSY = """
import os, pathlib, time, toys
def build():
    if os.environ["RANK"] == "1":
        pathlib.Path("busy").write_text(str(os.getpid()))
    time.sleep(60)
    return toys.tiny_cnn()
"""
# The first handler to be registered is the last to run.
KEEPS_ITS_WORLD = """
import atexit, pathlib
threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print(*(name.read_text() for name in threads.glob("*/comm"))))
from unshaken.distributed import join_world
world = join_world()
world.all_gather(world.max(1))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def start(*arguments, folder="."):
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores Ctrl-C
    return subprocess.Popen(arguments, env=environment, cwd=folder, preexec_fn=heed, **pipes)


def finish(process, code=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == code, err
    return out, err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def outcome(folder):
    weights = {path.name: path.read_bytes() for path in Path(folder).glob("[bl]*.safetensors")}
    return weights, untimed(RunFolder(folder).history())


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """The results of one process, and of two torchrun nodes with a process each."""
    folder = tmp_path_factory.mktemp("world")
    launcher = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [start(*launcher, f"--node-rank={n}", MEMBER, "world", folder=folder) for n in (0, 1)]
    for process in *nodes, start(sys.executable, MEMBER, "alone", folder=folder):
        finish(process)
    return [torch.load(folder / f"{name}.pt") for name in ("alone-0", "world-0", "world-1")]


@pytest.mark.xdist_group("members")
@pytest.mark.parametrize(
    "method", [*UNDER_LINF, "own part", *(f"{m} with batch norm" for m in WITH_BATCH_NORM)]
)
def test_two_processes_match_one(method, members):
    alone, leader, other = (results[method] for results in members)
    assert_close(leader[1:], alone[1:], rtol=1e-6, atol=1e-8)
    assert_close(untimed(leader[0]), untimed(alone[0]), rtol=1e-5, atol=1e-6, check_dtype=False)
    assert_close(other[1], leader[1], rtol=0, atol=0)
    assert other[2] == []  # only the leader calls back


@pytest.mark.xdist_group("members")
def test_the_watchdog_acts_in_the_runs_that_are_compared(members):
    for results in members:
        history, *_ = results["fast with batch norm"]
        assert history[-1]["attack_level"] > history[-1]["rollbacks"] > 0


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
    assert [json.loads(line)["count"] for line in out.splitlines()] == [40]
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


@on_linux
def test_no_thread_of_gloo_is_left_when_the_interpreter_shuts_down():
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"]
    launcher += [f"--master-port={free_port()}"]
    out, _ = finish(start(*launcher, sys.executable, "-c", KEEPS_ITS_WORLD))
    assert "python" in out and "gloo" not in out


def listening_addresses(pid):
    sockets = {str(link.resolve().name) for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@on_linux
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_job_listens_on_loopback_only_and_ends_with_its_leader(number, code, npz):
    busy = Path("busy")
    Path("busy.py").write_text(BUSY)
    leader = start(*UNSHAKEN, *TRAIN.split(), "--model", "busy.py:build", "--devices", "2")
    wait_until(lambda: busy.exists() and busy.read_text())
    other = int(busy.read_text())
    assert listening_addresses(leader.pid) == listening_addresses(other) == {"0100007F"}
    leader.send_signal(number)
    wait_until(lambda: has_ended(other), seconds=20)
    out, err = finish(leader, code)
    assert not out and "Traceback" not in err
