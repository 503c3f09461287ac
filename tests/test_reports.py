"""The page about one run or several, also as a browser lays it out."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from torch import nn
from toys import patterns, save_folder

import unshaken
from unshaken import InputError, jobs
from unshaken.progress import Display
from unshaken.reports.entries import read_entries
from unshaken.reports.seeds import grouped

NAMES = ["<img src=x onerror=alert(1)>", "=SUM(A1) $a$", "w" * 90]
RUNS = ["=a_1 & <i>", "_b $x$"]
CHROMIUM = shutil.which("chromium")
MEASURING = """<iframe src="compare.html" style="width: {width}px" onload="
  const page = contentDocument, pictures = [...page.images];
  document.body.textContent = JSON.stringify([
    page.documentElement.scrollWidth, pictures.length, pictures.filter(p => p.naturalWidth).length,
    page.body.innerText,
  ]);
"></iframe>"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    save_folder(folder / "data", *patterns(200, 3), NAMES)
    flags = {
        "data": str(folder / "data"),
        "eps": 0.3,
        "epochs": 2,
        "batch_size": 32,
        "suite": "quick",
    }
    for name, method in zip(RUNS, ["fast", "clean"], strict=True):
        jobs.train_and_evaluate(
            None, flags | {"method": method, "out": folder / name}, Display(False)
        )
    return [folder / name for name in RUNS]


def test_a_comparison_leads_with_the_verdicts(runs):
    page = html.unescape(unshaken.report(*runs).read_text("utf-8"))
    verdict = json.loads((runs[1] / "evaluation.json").read_text())
    parts = [f"{verdict['robust_accuracy']:.1%}", "Linf 0.3", "Loose upper bound", "against clean"]
    parts += ["against the budget", "against time", "True-class", "Best against last", "By class"]
    assert sorted(parts, key=page.index) == parts and "Not comparable" not in page
    assert page.count("method: ") == 2 and "Images that the attack broke" in page


def test_figures_from_different_conditions_are_called_not_comparable(runs):
    unshaken.evaluate(runs[0], eps=0.01, limit=9, suite="quick", out="audit")
    text = unshaken.report(runs[0], "audit", out="table.md").read_text("utf-8")
    assert "Not comparable: these figures come from different test images and threats." in text


def test_run_names_stay_text_in_tables(runs):
    with unshaken.report(*runs, out="table.csv").open(encoding="utf-8") as file:
        assert [row["Name"] for row in csv.DictReader(file)] == [f"'{RUNS[0]}", RUNS[1]]
    latex = unshaken.report(*runs, out="table.tex").read_text("utf-8")
    assert r"=a\_1 \& \textless{}i\textgreater{} &" in latex and r"\_b \$x\$ &" in latex


def test_only_our_own_page_is_replaced(runs, command):
    shutil.copytree(runs[0], "a")
    assert command("report a a --out page.html")[0] == command("report a --out page.html")[0] == 0
    Path("mine.html").write_text("precious")
    with pytest.raises(InputError, match="already exists"):
        unshaken.report("a", out="mine.html")
    assert command("report a none")[0] == 2


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("width", [360, 1280])
def test_in_a_browser_every_picture_loads_names_show_as_typed_and_nothing_overflows(runs, width):
    unshaken.report(*runs)
    Path("frame.html").write_text(MEASURING.format(width=width))
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]
    flags += ["no-first-run", "allow-file-access-from-files", "dump-dom", "user-data-dir=profile"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    line = [CHROMIUM, *(f"--{flag}" for flag in flags), Path("frame.html").resolve().as_uri()]
    dom = subprocess.run(line, capture_output=True, check=True, text=True, timeout=120).stdout
    used, pictures, loaded, text = json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1]))
    assert used <= width and pictures == loaded > 20
    assert all(name in text for name in NAMES + RUNS)


def test_runs_that_differ_only_in_their_seed_are_averaged(npz):
    flags = {"data": str(npz), "eps": 0.2, "epochs": 1, "batch_size": 32, "suite": "quick"}
    changes = {"a0": {}, "a1": {"seed": 1}, "slow": {"seed": 2, "lr": 0.001}, "again": {}}
    for name, change in changes.items():
        jobs.train_and_evaluate(None, flags | change | {"out": Path(name)}, Display(False))
    verdicts = [json.loads(Path(name, "evaluation.json").read_text()) for name in ("a0", "a1")]
    a, b = (100 * verdict["robust_accuracy"] for verdict in verdicts)
    mean = f"{(a + b) / 2:.1f}% ± {abs(a - b) / 2**0.5:.1f}"
    text = unshaken.report(*changes, out="table.md").read_text("utf-8")
    assert a != b and f"| a{{0,1}} | 2 | {mean} |" in text and "| slow | 1 |" in text
    with unshaken.report(*changes, out="table.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["Seeds"] for row in rows] == [*"2211"] and rows[1]["Robust, mean"] == mean
    assert mean in unshaken.report(*changes).read_text("utf-8")


def test_networks_from_python_are_averaged_only_if_they_are_alike():
    for seed, activation in enumerate([nn.ReLU, nn.ReLU, nn.Tanh]):
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), activation(), nn.Linear(16, 10))
        unshaken.train(model, patterns(60), eps=0.1, epochs=1, seed=seed, out=f"r{seed}")
    groups = grouped(read_entries([Path(f"r{seed}") for seed in range(3)]))
    assert [group.name for group in groups] == ["r{0,1}", "r2"]
