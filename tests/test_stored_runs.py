"""Folders that a released version wrote must keep opening. Never write these files again."""

import shutil
from pathlib import Path

import pytest
import torch
from toys import patterns, tiny_cnn

import unshaken


@pytest.fixture(autouse=True)
def _copies(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path, dirs_exist_ok=True)


def test_a_finished_run_gives_its_logits_and_its_report():
    logits = unshaken.load("finished")(torch.full((1, 1, 2, 2), 0.5))
    assert logits[0].tolist() == pytest.approx([-0.4030, -0.0317, 0.9273], abs=1e-3)
    assert len(unshaken.resume("finished").history) == 4
    assert "83.3%" in unshaken.report("finished").read_text()


def test_an_unfinished_run_goes_on():
    run = unshaken.resume("unfinished", model=tiny_cnn(), data=patterns(200))
    assert [row["epoch"] for row in run.history] == [1, 2, 3, 4]
    assert run.history[-1]["val_clean_accuracy"] > 0.9
