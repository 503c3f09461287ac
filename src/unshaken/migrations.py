"""Bring what earlier releases stored up to today's formats. No other code knows an old format.

Run folder 1 (0.1.0) has no fingerprints, and was saved only between epochs. Run folders 1 and 2
(0.2.0) do not list their splits, so the rule that made them is kept here.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from unshaken.data import Images
from unshaken.data.sampling import rank_in_class
from unshaken.findings import KINDS

if TYPE_CHECKING:
    from unshaken.methods.method import Method

Stored = dict[str, Any]


def config(values: Stored) -> Stored:
    """A run that was saved without one of today's parts did not have it."""
    if "format" in values and isinstance(values.get("parts"), dict):
        absent = dict.fromkeys(("guard", "fine_tuning_loss", "gpu_activation"))
        values["parts"] = absent | {"calibrate": False, "clean_start": 0.0} | values["parts"]
        # Only hub models were fine-tuned, unless they began without weights.
        hub, _, name = str(values.get("model")).partition(":")
        trained = bool(values.get("weights")) or not name.endswith(".untrained")
        values.setdefault("fine_tune", hub in ("timm", "torchvision", "hf") and trained)
    return values


def findings(values: Stored) -> Stored:
    """For run.json, evaluation.json, and the finished parts of evaluations and studies."""
    if "finding_codes" not in values:
        codes = {kind.title: code for code, kind in KINDS.items()}
        texts = values.setdefault("findings", [])
        values["finding_codes"] = [codes[text.partition(":")[0]] for text in texts]
    return values


def chunk(values: Stored) -> Stored:
    """For a finished part of an evaluation."""
    return {"missed_by_pgd": 0} | findings(values)


def preprocessing(values: Stored) -> Stored:
    """For run.json, and for the attribute of a model that a user has pickled."""
    return {"resize" if key == "framing" else key: value for key, value in values.items()}


def seen_splits(saved: Stored, hashes: dict[str, str]) -> list[str]:
    """The digests that stand in for the fingerprints that format 1 lacks."""
    return [hashes[key] for key in ("data", "val") if key == "data" or saved["select_on"] == "val"]


def split_rows(
    saved: Stored, labels: Tensor, validation: Images | None = None, most: int | None = None
) -> dict[str, Tensor]:
    """The rows that formats 1 and 2 used. `validation` is what the rows of "val" point into."""

    def first(rows: Tensor, size: float) -> Tensor:
        rank, sizes = rank_in_class(labels[rows])
        depth = ((rank + 0.5) / sizes).where(rank < sizes - 1, 2.0)
        count = max(1, round(size * len(rows))) if size < 1 else int(size)
        return rows[depth.argsort(stable=True)[:count].sort().values]

    split = {"train": torch.arange(len(labels))}
    for name in "test", "val":
        if isinstance(saved[name], int | float):
            split[name] = first(split["train"], saved[name])
            split["train"] = split["train"][~torch.isin(split["train"], split[name])]
    if saved["limit"]:
        split["train"] = first(split["train"], saved["limit"])
    if validation is not None:
        val = split.setdefault("val", torch.arange(len(validation)))
        if most and most < len(val):
            spread = (2 * torch.arange(most) + 1) * len(val) // (2 * most)
            by_class = validation.labels[val].argsort(stable=True)
            split["val"] = val[by_class[spread].sort().values] if validation.paths else val[:most]
    return split


def checkpoint(state: Stored, method: "Method", batches: int, rows: Tensor, images: int) -> Stored:
    """The tree in state.safetensors. `rows` are those of the training images among `images`."""
    if "epochs_done" in state:
        return state
    old, history = state["trainer"], state["history"]
    averages, parts = old["averages"], dict[str, Any]()
    if "own-average" in averages:
        parts["attack"] = averages["own-average"]
    if method.averaging:
        parts["averaging"] = averages["delivered-average"]
    if method.guard and (method.averaging or "delivered-average" in averages):
        parts["guard"] = {
            "onset": method.guard.onset(history),
            "average": averages["delivered-average"],
        }
    if method.watchdog:
        parts["watchdog"] = old["watch"]
    for name, table in old["tables"].items():  # they had a row for each training image only
        kinds = [term.model_dump()["kind"] for term in method.loss]
        whole = table.new_zeros(images, table.shape[1]).index_copy_(0, rows, table)
        parts.setdefault(f"loss.{kinds.index('ensembling')}", {})[name] = whole
    trainer = {
        "clock": {"step": old["step"], **old.get("epochs", {"origin": (0, 0), "batches": batches})},
        "history": history,
        "diagnostics": old.get("diagnostics", []),
        "model": old["model"],
        "optimiser": old["optimiser"],
        "parts": parts,
    }
    later = {"epoch_began": 0.0, "seconds": history[-1]["seconds"] if history else 0}
    return later | state | {"trainer": trainer, "signature": {}}


def is_study_table(path: Path) -> bool:
    """0.2.0 kept no list of a study's files, so they are known by how they begin and end."""
    legend = "Published values follow in brackets."
    patterns = {
        ".html": rf'<!doctype html>.*content="unshaken">.*{legend}.*',
        ".md": rf"#.*{legend}\n",
        ".tex": rf"\\begin{{table}}\n\\centering\n\\caption{{[^\n]*{legend}.*\\end{{table}}\n",
        ".csv": "table,row,column,mean,deviation,seeds,published,.*",
    }
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    return bool(re.fullmatch(patterns[path.suffix], text, re.DOTALL | re.IGNORECASE))
