"""What the benchmarks share: data, timing and tables."""

import argparse
import platform
import re
import time
from pathlib import Path

import torch

from unshaken.data import as_floats, open_data
from unshaken.runtime.hardware import has_bfloat16

BUDGETS = {"fashion-mnist": 0.1, "cifar10": 8 / 255, "mnist": 0.3}


def arguments(description, **options):
    """Parses --data, --threads and one flag per option, then says what machine this is."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="folder of cifar10, mnist and fashion-mnist.npz")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    for name, default in options.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        parser.add_argument(f"--{name}", type=kind, default=default, nargs="*" if many else None)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    bfloat16 = "with" if has_bfloat16(torch.device("cpu")) else "without"
    print(
        f"{named[1] if named else platform.processor()} {bfloat16} bfloat16, "
        f"{args.threads} threads, torch {torch.__version__}\n"
    )
    return args


def load(folder, name, split, count=None):
    """Images as floats, and their labels. The sample needs no folder."""
    if folder is None and name != "sample":
        raise SystemExit(f"Pass --data, a folder that holds {name}.npz.")
    images = open_data(name if name == "sample" else folder / f"{name}.npz").first_of(split)
    return as_floats(images.tensor()[:count]).contiguous(), images.labels[:count]


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def fastest_of(repeats, contenders):
    """Each contender's best time. They take turns, so that a slow moment hits all alike."""
    rounds = [{name: timed(run)[1] for name, run in contenders.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in contenders}


def table(*headings):
    """Prints a Markdown table's head, and returns a function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    row(*headings)
    row(*["---"] * len(headings))
    return row
