"""After ten epochs, `fast` widens its crops, averages its weights and keeps its rate up."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from toys import patterns, same_weights, tiny_cnn, untimed

import unshaken

SHAPE = (3, 32, 32)
DATA, VAL = patterns(24, 3, SHAPE), patterns(6, 3, SHAPE, seed=1)
PLAIN = {"method": unshaken.method("fast", averaging=None), "augment": "shift-flip"}


def train(epochs, **options):
    options |= {"eps": 0.03, "epochs": epochs, "batch_size": 12, "val": VAL, "progress": False}
    return unshaken.train(tiny_cnn(3, SHAPE), DATA, **options)


def test_the_first_ten_epochs_know_nothing_of_it():
    run, plain = train(10, out="run"), train(10, **PLAIN)
    assert untimed(run.history) == untimed(plain.history) and same_weights(run.model, plain.model)
    assert not list(Path("run").glob("*-live.*"))
    assert same_weights(unshaken.load("run", live=True, model=run.model), run.model)


def test_the_crops_widen_in_the_eleventh():
    widening, plain = (train(11, **PLAIN | {"augment": a}) for a in ("widening", "shift-flip"))
    alike = [a["loss"] == b["loss"] for a, b in zip(widening.history, plain.history, strict=True)]
    assert alike == [True] * 10 + [False]


@pytest.mark.parametrize(("epochs", "last_rate"), [(10, 0), (20, 0.25), (30, 0.5), (50, 0.5)])
def test_the_rate_ends_higher_the_longer_the_run(epochs, last_rate):
    trainer = unshaken.Trainer(tiny_cnn(), eps=0.1, epochs=epochs, batches=1000)
    trainer.clock.step = 1000 * epochs - 1
    trainer.step(*patterns(4))
    assert trainer.history[-1]["lr"] == pytest.approx(0.01 * last_rate, abs=1e-5)


def test_the_average_starts_as_the_plain_mean_of_the_steps_since():
    model, seen = tiny_cnn(), []
    trainer = unshaken.Trainer(model, eps=0.1, epochs=100, batches=1)
    for step in range(16):
        assert (trainer.model is model) == (step <= 10)
        trainer.step(*patterns(8, seed=step))
        seen.append(model[0].weight.detach().clone())
    assert_close(trainer.model[0].weight, torch.stack(seen[10:]).mean(0))


@pytest.mark.parametrize("stopped_after", [10, 11])
def test_a_run_resumes_across_the_change(stopped_after):
    def stop(epoch):
        if epoch.metrics["epoch"] == stopped_after:
            raise KeyboardInterrupt

    whole = train(13, out="whole")
    with pytest.raises(KeyboardInterrupt):
        train(13, out="run", callbacks=stop)
    resumed = unshaken.resume("run", model=tiny_cnn(3, SHAPE), data=DATA, val=VAL)
    assert untimed(resumed.history) == untimed(whole.history)
    assert {frozenset(row) for row in whole.history} == {frozenset(whole.history[0])}
    last, live = (
        [unshaken.load(folder, "last", live=live, model=whole.model) for folder in ("run", "whole")]
        for live in (False, True)
    )
    assert same_weights(*last) and same_weights(*live) and not same_weights(last[0], live[0])
