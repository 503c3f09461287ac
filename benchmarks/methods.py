"""Time a step of every published method beside its naive transcription in the tests.

Steps are taken late in a run, when every part of a method is active, at its own batch size.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import torch
from common import arguments, fastest_of, load, table

import unshaken
from unshaken import models
from unshaken.runtime import Runtime, reusing_memory

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from naive import METHODS, Naive

EPOCHS, BATCHES, FIRST_STEP = 10, 100, 800


def naive_steps(name, model, images, labels):
    naive = Naive(
        name, copy.deepcopy(model), 0.1, "linf", EPOCHS, BATCHES, len(labels), copy.deepcopy(model)
    )
    naive.t, naive.clean_losses[FIRST_STEP // BATCHES - 1] = FIRST_STEP, [1e-9]
    return partial(naive.step, images, labels, torch.arange(len(labels)))


def our_steps(name, model, images, labels, precision):
    runtime = Runtime.tuned(model := copy.deepcopy(model), images[:2], precision)
    sizes = {"epochs": EPOCHS, "batches": BATCHES, "images": len(labels)}
    teacher = copy.deepcopy(model) if unshaken.method(name).needs_teacher else None
    trainer = unshaken.Trainer(model, name, eps=0.1, teacher=teacher, runtime=runtime, **sizes)
    trainer.clock.step = FIRST_STEP
    trainer.history.append({"clean_loss": 1e-9, "net_epochs": 0})
    return partial(trainer.step, runtime.place(images), labels, torch.arange(len(labels)))


def steps_of(name):
    return getattr(unshaken.method(name).attack, "steps", 1)


def main():
    args = arguments(__doc__, model="small-cnn", repeats=3, methods=METHODS)
    all_images, all_labels = load(None, "sample", "train", 128)
    model = models.build(args.model, all_images.shape[1:], 10)
    row = table("Method", "Naive, ms a step", "Speed-up, float32", "Speed-up, default precision")
    for name in args.methods:
        size = unshaken.method(name).batch_size
        batch = name, model, all_images[:size], all_labels[:size]
        steps = {p: our_steps(*batch, p) for p in ("float32", "auto")}
        steps["naive"] = naive_steps(*batch)
        # Two steps at a time, because NuAT and GAT alternate between two attacks.
        pairs = {key: lambda step=step: (step(), step()) for key, step in steps.items()}
        with reusing_memory():  # for the transcription too
            seconds = fastest_of(args.repeats * (1 if steps_of(name) > 2 else 4), pairs)
        ratios = (f"{seconds['naive'] / seconds[p]:.2f}" for p in ("float32", "auto"))
        row(f"`{name}`", f"{seconds['naive'] * 500:.0f}", *ratios)


if __name__ == "__main__":
    main()
