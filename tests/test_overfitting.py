"""Once `fast` overfits, it widens its crops, averages its weights and keeps its rate up."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from toys import patterns, same_weights, tiny_cnn, untimed

import unshaken
from unshaken.methods.parts import Guard, Selection
from unshaken.training import validation
from unshaken.training.best_epoch import Best
from unshaken.training.validation import Score

SHAPE = (3, 32, 32)
VAL = torch.eye(3).repeat(4, 1)[:, :, None, None].expand(-1, *SHAPE), torch.arange(12) % 3
NOISE = patterns(24, 3, SHAPE, noise=100)  # which can only be learnt by heart
UNGUARDED = {"method": unshaken.method("fast", guard=None), "augment": "shift-flip"}


def train(data, epochs=16, **options):
    options |= {"eps": 0.001, "epochs": epochs, "batch_size": 6, "val": VAL, "progress": False}
    return unshaken.train(tiny_cnn(3, SHAPE), data, **options)


def history(gaps, rates=None):
    rows = zip(gaps, rates or [1] * len(gaps), strict=True)
    return [{"train_accuracy": 0.5 + g, "val_robust_accuracy": 0.5, "lr": lr} for g, lr in rows]


@pytest.mark.parametrize(
    ("rows", "onset"),
    [
        (history([0.3] * 9), None),
        (history([0.3] * 12), 10),
        (history([0.05] * 12 + [0.15] * 3), 14),
        (history([0.05] * 12 + [0.15, 0.05, 0.05]), None),
        (history([0.05] * 12 + [0.3] * 3, [1] * 12 + [0.19] * 3), None),
        (history([0.3] * 14, [*range(1, 13), 11, 10]), 13),
    ],
    ids=["too early", "at once", "later", "a blip", "too late", "only past the peak"],
)
def test_the_onset_takes_a_lasting_gap_while_the_rate_is_still_high(rows, onset):
    assert getattr(Guard().onset(rows), "epochs_done", None) == onset


def test_a_run_that_does_not_overfit_knows_nothing_of_it():
    run, plain = train(VAL, augment="widening", out="run"), train(VAL, **UNGUARDED)
    assert untimed(run.history) == untimed(plain.history) and same_weights(run.model, plain.model)
    assert not list(Path("run").glob("*-live.*"))
    assert same_weights(unshaken.load("run", live=True, model=run.model), run.model)


def test_one_that_does_holds_its_rate_and_widens_its_crops():
    run, narrow = train(NOISE, augment="widening"), train(NOISE, augment="shift-flip")
    onset = Guard().onset(run.history).epochs_done
    assert {row["lr"] for row in run.history[onset - 1 :]} == {run.history[-1]["lr"]}
    alike = [a["loss"] == b["loss"] for a, b in zip(run.history, narrow.history, strict=True)]
    assert alike == [True] * onset + [False] * (16 - onset)


def test_the_average_starts_as_the_plain_mean_of_the_steps_since():
    model, seen = tiny_cnn(), []
    trainer = unshaken.Trainer(model, eps=0.1, epochs=100, batches=1)
    for step in range(16):
        trainer.history[:] = history([0.3] * step, [0.01] * step)
        trainer.step(*patterns(8, seed=step))
        assert (trainer.model is model) == (step < 10)
        seen.append(model[0].weight.detach().clone())
    assert_close(trainer.model[0].weight, torch.stack(seen[10:]).mean(0))


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ([0.4, 0.385], [0.395, 0.39], 3),
        ([0.35, 0.4], [0.37, 0.385, 0.39, 0.389], 5),  # a lucky epoch does not outlast the leeway
        ([0.4, 0.385], [0.375], 2),  # nor is the leeway granted twice
    ],
)
def test_once_the_leeway_ends_the_best_epoch_within_it_is_kept(before, after, kept):
    best, network = Best(), unshaken.Trainer(tiny_cnn(), eps=0.1, batches=1).network
    for epoch, robust in enumerate(before + after, 1):
        selection = Selection(leeway=0.02 * (epoch <= len(before)))
        best.consider(epoch, Score(0.8, robust, False), network, selection)
    assert best.epoch == kept


def test_the_best_live_weights_are_those_of_the_best_epoch(monkeypatch):
    scores, live = iter([0.1] * 11 + [0.2, 0.15, 0.1]), []
    monkeypatch.setattr(
        validation.Validator, "__call__", lambda *_: Score(0.5, next(scores), False)
    )

    def note(epoch):
        live.append(unshaken.load("run", "last", live=True, model=epoch.model))

    run = train(NOISE, epochs=14, out="run", callbacks=note)
    assert run.best_epoch == 12 and not same_weights(run.model, live[11])
    assert same_weights(unshaken.load("run", live=True, model=run.model), live[11])


def test_averaging_that_is_asked_for_runs_from_the_start():
    run = train(NOISE, method=unshaken.method("fast", averaging={}))
    assert Guard().onset(run.history) and "live_val_robust_accuracy" in run.history[0]


def test_a_run_saved_before_the_guard_existed_resumes_without_it():
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(NOISE, **UNGUARDED, out="run", callbacks=stop)
    text = (config := Path("run/config.yaml")).read_text()
    assert "  guard: null\n" in text and config.write_text(text.replace("  guard: null\n", ""))
    resumed = unshaken.resume("run", model=tiny_cnn(3, SHAPE), data=NOISE, val=VAL)
    assert untimed(resumed.history) == untimed(train(NOISE, **UNGUARDED).history)


@pytest.mark.parametrize("epochs_averaged", [0, 1])
def test_a_run_resumes_across_the_onset(epochs_averaged):
    whole = train(NOISE, out="whole")

    def stop(epoch):
        if epoch.metrics["epoch"] == Guard().onset(whole.history).epochs_done + epochs_averaged:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(NOISE, out="run", callbacks=stop)
    resumed = unshaken.resume("run", model=tiny_cnn(3, SHAPE), data=NOISE, val=VAL)
    assert untimed(resumed.history) == untimed(whole.history)
    assert {frozenset(row) for row in whole.history} == {frozenset(whole.history[0])}
    last, live = (
        [unshaken.load(folder, "last", live=live, model=whole.model) for folder in ("run", "whole")]
        for live in (False, True)
    )
    assert same_weights(*last) and same_weights(*live) and not same_weights(last[0], live[0])
