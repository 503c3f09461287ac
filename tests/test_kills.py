"""kill -9 at random moments, from start-up to the report. A longer trial: pytest --kills 100."""

import json
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

from toys import untimed

from unshaken import cli
from unshaken.runs import RunFolder, is_run

METHODS = ["fast", "mlcat-wp-te-bs", "nuat2-wa", "nuat-hybrid", "at-te-cs", "trades-awp"]
# Saving after every step puts many of the kills in the middle of a save.
TRAIN = "train --data toy.npz --eps 0.1 --epochs 3 --batch-size 64 --augment crop-flip"
TRAIN += " --checkpoint-minutes 1e-9 --suite quick --quiet"


def run_command(folder, line):
    os.chdir(folder)
    sys.argv, sys.stdout = ["unshaken", *line.split()], Path(os.devnull).open("w")  # noqa: SIM115
    cli.main()


def results(folder):
    weights = {path.name: path.read_bytes() for path in Path(folder).glob("[bl]*.safetensors")}
    verdict = json.loads(Path(folder, "evaluation.json").read_text())
    return (
        weights,
        untimed(RunFolder(folder).history()),
        verdict["margin"],
        RunFolder(folder).info(),
    )


def test_a_run_killed_at_any_moment_ends_on_the_same_bits(npz, request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    processes = multiprocessing.get_context("forkserver")  # so that PyTorch is imported only once
    processes.set_forkserver_preload(
        ["unshaken.jobs", "torch._dynamo", "matplotlib.figure", "pytest"]
    )

    def start(line):
        process = processes.Process(target=run_command, args=(Path.cwd(), line))
        process.start()
        return process

    chance, wanted, tally, lengths = (
        random.Random(0),
        request.config.getoption("kills"),
        Counter(),
        {},
    )
    for number in count():
        method = METHODS[number % len(METHODS)]
        line = f"{TRAIN} --method {method}"
        if method not in lengths:
            process, began = start(f"{line} --out {method}"), time.monotonic()
            process.join()
            lengths[method] = time.monotonic() - began
        folder = Path(f"broken-{number}")
        while not (folder / "report.html").exists():
            resume = is_run(folder) and chance.random() < 0.5
            process = start(f"resume {folder} --quiet" if resume else f"{line} --out {folder}")
            process.join(
                chance.uniform(0, 0.6 * lengths[method]) if tally["kills"] < wanted else None
            )
            process.kill()
            process.join()
            assert process.exitcode in (0, -9)
            if process.exitcode:
                tally["kills"] += 1
                tally["with a file half written"] += any(folder.glob("*.unfinished"))
                tally["after training"] += is_run(folder) and RunFolder(folder).info().finished
        assert results(folder) == results(method)
        tally["identical runs"] += 1
        if tally["kills"] >= wanted:
            print(dict(tally))
            return
