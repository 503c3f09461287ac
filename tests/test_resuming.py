"""Whatever stops a run, it goes on to the same end."""

import errno
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from toys import UNDER_LINF, Around, patterns, same_weights, teacher_for, tiny_cnn, untimed

import unshaken
from unshaken import InputError, Interrupted, TrainingError
from unshaken.runs import RunFolder, files

DATA = patterns(70, noise=0.3)
STORED = Path(__file__).parent / "stored"
TRAIN = "train --data toy.npz --eps 0.1 --epochs 3 --batch-size 64 --suite quick"


def network():
    return nn.Sequential(nn.Dropout(0.1), tiny_cnn())


def train(model=None, **options):
    usual = {"eps": 0.1, "epochs": 3, "batch_size": 20, "augment": "crop-flip", "progress": False}
    return unshaken.train(model or network(), DATA, **usual | options)


def before_steps(monkeypatch, steps, action):
    """Acts once before each of these steps."""
    real_step, pending = unshaken.Trainer.step, set(steps)

    def step(trainer, *batch):
        if trainer.clock.step in pending:
            pending.remove(trainer.clock.step)
            action()
        return real_step(trainer, *batch)

    monkeypatch.setattr(unshaken.Trainer, "step", step)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise SystemExit


def weight_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[bl]*.safetensors")}


@pytest.mark.parametrize("method", UNDER_LINF)
def test_every_method_resumes_within_an_epoch_to_the_same_bits(method, monkeypatch):
    options = {"method": method, "teacher": (teacher := teacher_for(method))}
    whole, again = train(**options, out="whole"), "teacher=..., " * bool(teacher)
    before_steps(monkeypatch, [1, 9], terminate)
    with pytest.raises(Interrupted, match=rf"resume\('broken', model=..., {again}data=...\)"):
        train(**options, out="broken")
    with pytest.raises(Interrupted):
        unshaken.resume("broken", model=network(), data=DATA, teacher=teacher)
    assert untimed(train(**options, out="broken").history) == untimed(whole.history)
    assert weight_files("broken") == weight_files("whole")


def test_a_long_epoch_is_saved_by_time_also_across_phases(monkeypatch):
    phases = [{"start": 0, "batch_size": 32, "image_size": 6}, {"start": 0.3, "batch_size": 9}]
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(8), network())
    options = {"phases": phases, "method": "at-te", "checkpoint_minutes": 1e-9}
    whole = train(pooled, **options)
    before_steps(monkeypatch, [12], crash)
    with pytest.raises(SystemExit):
        train(pooled, **options, out="run")
    assert files.read_tree(RunFolder("run").state)["trainer"]["clock"]["step"] == 12
    resumed = unshaken.resume("run", model=pooled, data=DATA)
    assert untimed(resumed.history) == untimed(whole.history) and same_weights(
        resumed.model, whole.model
    )
    assert resumed.model[1][1][1].num_batches_tracked == [2, 9, 16][whole.best_epoch - 1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_continues(number, command, npz, monkeypatch):
    command(f"{TRAIN} --model toys:tiny_cnn --out whole")
    before_steps(monkeypatch, [6], lambda: os.kill(os.getpid(), number))
    code, out, err = command(f"{TRAIN} --model toys:tiny_cnn --out run")
    assert (code, out) == (128 + number, "") and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    code, _, err = command(err.splitlines()[-1].partition("To continue: unshaken ")[2])
    assert code == 0 and "from step 2 of epoch 2" in err
    assert weight_files("run") == weight_files("whole")


def test_the_same_command_continues_its_own_default_folder(command, npz, monkeypatch):
    before_steps(monkeypatch, [6], terminate)
    assert [command(line)[0] for line in (TRAIN, f"{TRAIN} --seed 1", TRAIN)] == [143, 0, 0]
    assert [RunFolder(run).config().seed for run in sorted(Path("runs").iterdir())] == [0, 1]
    Path("runs/toy-fast/report.html").unlink()  # as if it had been killed during the verdict
    assert command(f"{TRAIN} --out runs/toy-fast")[0] == 0
    assert command(f"{TRAIN} --out runs/toy-fast")[0] == 2
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert command(TRAIN)[0] == 0 and len(list(Path("runs").iterdir())) == 2


def test_minutes_resume_with_the_time_that_was_left(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    before_steps(monkeypatch, range(99), lambda: now.append(now.pop() + 3))
    before_steps(monkeypatch, [5], terminate)
    with pytest.raises(Interrupted):
        train(epochs=None, minutes=1, out="run")
    now[0] = 1000
    run = unshaken.resume("run", model=network(), data=DATA)
    assert now[0] == 1000 + 60 - 18 and run.history[-1]["seconds"] == 60


@pytest.mark.parametrize("writes", range(10))
def test_a_full_disk_leaves_the_previous_checkpoint(writes, monkeypatch):
    real_sync, allowed = os.fsync, [math.inf]

    def fill_up(_):
        allowed[0] = min(allowed[0], writes)

    def sync(handle):
        allowed[0] -= 1
        if allowed[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_sync(handle)

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync)
        with pytest.raises(TrainingError, match=r"Cannot write run/.*No space left.*To continue"):
            train(out="run", callbacks=fill_up)
    assert unshaken.load("run", model=network()) and not list(Path("run").glob("*.unfinished"))
    assert same_weights(unshaken.resume("run", model=network(), data=DATA).model, train().model)


def test_changed_data_is_refused_and_moved_data_or_lost_starting_weights_are_not(
    command, npz, monkeypatch
):
    torch.save(tiny_cnn(seed=4).state_dict(), "start.pt")
    before_steps(monkeypatch, [2], terminate)
    command(f"{TRAIN} --model toys:tiny_cnn --weights start.pt --out run")
    Path("start.pt").unlink()
    npz.rename("moved.npz")
    images, labels = patterns(300, seed=5)
    np.savez(npz, x_train=images, y_train=labels, x_test=images, y_test=labels)
    code, _, err = command("resume run --model toys:tiny_cnn")
    assert code == 2 and "differs in: data, val, test" in err
    assert command("resume run --model toys:tiny_cnn --data moved.npz")[0] == 0
    Path("moved.npz").rename("again.npz")
    assert command("resume run --model toys:tiny_cnn --data again.npz")[0] == 0


@pytest.mark.parametrize("method", ["fast", "nuat2-wa", "mlcat-wp-te-bs", "trades-awp", "fbf"])
def test_micro_batches_give_the_whole_batchs_gradient(method):
    chosen = unshaken.method(method, **({"watchdog": None} if method == "fast" else {}))
    options = {"method": chosen, "batch_size": 64, "epochs": 2}
    whole, split = (
        train(tiny_cnn(norm=False).double(), **options, micro_batch_size=size, out=f"{size}")
        for size in (None, 9)
    )
    last = (
        unshaken.load(run.folder, "last", model=run.model).state_dict() for run in (whole, split)
    )
    assert_close(*last, rtol=1e-6, atol=1e-9)


def test_micro_batches_bound_what_is_held_and_count_once_in_batch_norm():
    model, sizes = tiny_cnn(), set()
    model[0].register_forward_hook(lambda _, __, output: sizes.add(len(output)))
    run = train(model, batch_size=63, epochs=1, micro_batch_size=8)
    assert max(sizes) == 8 and run.model[1].num_batches_tracked == 8


def test_running_out_of_memory_names_the_setting_to_lower(monkeypatch):
    greedy = Around(
        tiny_cnn(), before=lambda x: x + torch.zeros(2**58 if len(x) > 16 else 1)[0]
    ).train()
    with pytest.raises(TrainingError, match=r"Out of memory. Set micro_batch_size to 10"):
        train(greedy, out="run")
    assert len(unshaken.resume("run", model=greedy, data=DATA, micro_batch_size=10).history) == 3
    with pytest.raises(TrainingError, match=r"Out of memory. Lower batch_size"):
        unshaken.evaluate(greedy, DATA, eps=0.1)
    monkeypatch.setattr("unshaken.training.planning.host_memory", lambda: 20_000)
    with pytest.raises(InputError, match=r"Set micro_batch_size to \d+ or less"):
        train()


def test_callbacks_see_each_epoch_and_cannot_disturb_the_run():
    seen = []

    def meddle(epoch):
        seen.append(dict(epoch.metrics))
        epoch.metrics.clear()
        nn.init.normal_(next(epoch.model.parameters()))

    run = train(callbacks=[meddle])
    assert seen == run.history and same_weights(run.model, train().model)


def test_tensorboard_shows_each_epoch_once_after_a_resume(monkeypatch):
    before_steps(monkeypatch, [9], crash)
    with pytest.raises(SystemExit):
        train(out="run", tensorboard=True)
    history = unshaken.resume("run", model=network(), data=DATA).history
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [
        (r["epoch"], pytest.approx(r["loss"])) for r in history
    ]


def test_a_newer_format_is_refused():
    shutil.copytree(STORED / "format-1/finished", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("format: 1", "format: 99\nnovel: 1"))
    for open_it in unshaken.load, unshaken.resume, unshaken.report, unshaken.evaluate:
        with pytest.raises(InputError, match=r"format 99.*Upgrade unshaken"):
            open_it("run")
