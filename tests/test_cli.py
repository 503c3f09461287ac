"""The commands, their config files and their reports."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from toys import patterns, same_weights

import unshaken
from unshaken.runs import read_config

TRAIN = "train --data toy.npz --eps 0.1 --epochs 2 --batch-size 32 --suite quick"
NETWORK = """
from pathlib import Path
from toys import tiny_cnn

def build():
    Path("ran").touch()
    return tiny_cnn()
"""


def verdict(command, line):
    code, out, err = command(f"{line} --json")
    assert code == 0, err
    return json.loads(out)


def saved_config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_help_does_not_wait_for_torch():
    script = "import sys, unshaken.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    shown = subprocess.run([sys.executable, "-m", "unshaken", "--help"], capture_output=True)
    assert shown.returncode == 0 and b"unshaken train" in shown.stdout


def test_the_main_job_on_the_sample(command):
    code, out, err = command("train --epochs 2")
    assert code == 0 and "robust accuracy" in out and "epoch   2" in err
    kept = json.loads(Path("runs/sample-fast/evaluation.json").read_text())
    assert kept["suite"] == "standard" and kept["robust_accuracy"] > 0.62
    page = Path("runs/sample-fast/report.html").read_text()
    assert f"{kept['robust_accuracy']:.1%}" in page and "Ankle boot" in page
    assert page.count("data:image/png") == 24 and page.count("data:image/svg") == 6
    assert "http" not in page.replace("http-equiv", "")


def test_json_is_the_stored_verdict_and_eval_repeats_it(command, npz):
    printed = verdict(command, f"{TRAIN} --out a")
    assert printed == json.loads(Path("a/evaluation.json").read_text())
    assert verdict(command, "eval a --suite quick")["margin"] == printed["margin"]
    assert verdict(command, "eval a")["suite"] == "standard"
    assert verdict(command, "eval a --limit 7 --eps 1/255")["count"] == 7
    assert printed == json.loads(Path("a/evaluation.json").read_text())


def test_a_saved_config_repeats_the_run_and_flags_override_it(command, npz):
    verdict(command, f"{TRAIN} --method nuat-wa --out a")
    verdict(command, "train --config a/config.yaml --out b")
    assert same_weights(unshaken.load("a"), unshaken.load("b"))
    verdict(command, "train --config a/config.yaml --epochs 1 --method fgsm --out c")
    assert saved_config("c")["epochs"] == 1 and saved_config("c")["parts"]["averaging"] is None
    verdict(command, "train --config a/config.yaml --method fast --out d")
    assert [saved_config("d")[key] for key in ("lr", "epochs", "batch_size")] == [0.01, 2, 32]


def test_a_saved_config_does_not_force_its_hardware_on_another_machine(command, npz, monkeypatch):
    verdict(command, f"{TRAIN} --precision bfloat16 --out a")
    monkeypatch.setattr("unshaken.runtime.hardware.has_bfloat16", lambda _: False)
    verdict(command, "train --config a/config.yaml --device cpu --out b")
    assert [saved_config(run)["precision"] for run in "ab"] == ["bfloat16", "float32"]


@pytest.mark.parametrize(("val", "count"), [("50", 50), ("0.25", 75), ("other.npz", 7)])
def test_val_is_a_count_a_share_or_a_file(command, npz, val, count):
    images, labels = patterns(7, seed=2)
    np.savez("other.npz", x=images, y=labels)
    verdict(command, f"{TRAIN} --val {val} --out a")
    assert json.loads(Path("a/run.json").read_text())["sizes"]["val"] == count


def test_a_named_network_takes_its_classes_and_activation_from_its_weights(command, npz):
    verdict(command, f"{TRAIN} --activation elu --out a")
    images, labels = patterns(40, seed=1)
    np.savez("few.npz", x=images[labels < 5], y=labels[labels < 5])
    Path("copy.safetensors").write_bytes(Path("a/best.safetensors").read_bytes())
    models = ["a", "small-cnn --weights a/best.safetensors"]
    models.append("small-cnn --weights copy.safetensors --activation elu")
    results = [verdict(command, f"eval {m} --data few.npz --eps 0.1 --suite quick") for m in models]
    assert len({result["model"]["sha256"] for result in results}) == 1


def test_a_flag_keeps_settings_that_the_file_ties_to_nothing_else(command, npz):
    Path("run.yaml").write_text("activation: silu\nminutes: 9\nparts: {attack: {steps: 3}}")
    verdict(command, f"{TRAIN} --config run.yaml --model small-cnn --method at --out a")
    saved = saved_config("a")
    assert (saved["activation"], saved["parts"]["attack"]["steps"]) == ("silu", 3)
    assert (saved["epochs"], saved["minutes"]) == (2, None)


def test_each_default_folder_is_new(command, npz):
    verdict(command, TRAIN), verdict(command, TRAIN)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["toy-fast", "toy-fast-2"]


def test_data_without_a_test_split_is_never_judged_on_training_images(command):
    images, labels = patterns(200)
    np.savez("toy.npz", x=images, y=labels)
    assert verdict(command, f"{TRAIN} --out a")["count"] == 20
    assert json.loads(Path("a/run.json").read_text())["sizes"] == {"train": 162, "val": 18}
    np.savez("toy.npz", x=images.flip(0), y=labels.flip(0))
    code, _, err = command("eval a")
    assert code == 2 and "has changed" in err


def test_a_run_folder_never_runs_the_code_it_names(command, npz):
    Path("net.py").write_text(NETWORK)
    expected = verdict(command, f"{TRAIN} --model net.py:build --out a")
    Path("ran").unlink()
    for line in "eval a", "resume a", f"{TRAIN} --model a", "eval a --attack transfer:source=a":
        code, _, err = command(line)
        assert code == 2 and "never runs code" in err and not Path("ran").exists()
    assert (
        verdict(command, "eval a --model net.py:build --suite quick")["robust"]
        == expected["robust"]
    )


def test_any_model_can_be_audited(command, npz, victim):
    Path("net.py").write_text(NETWORK)
    torch.save(victim[0].state_dict(), "net.pt")
    line = "eval net.py:build --weights net.pt --data toy.npz --eps 0.05,0.15"
    result = verdict(command, f"{line} --out audit")
    assert result["robust"] == unshaken.evaluate(victim[0], npz, eps=0.15).robust.tolist()
    page = Path("audit/report.html").read_text()
    assert result["model"]["sha256"] in page and result["data"]["sha256"] in page
    assert "against the budget" in page and "Majority-class" in page
    assert command(f"{line} --require {result['robust_accuracy']}")[0] == 0
    assert command(f"{line} --require {result['robust_accuracy'] + 0.01}")[0] == 3
    attacked = verdict(command, f"{line} --attack pgd:steps=3,target=random --attack fgsm")
    assert attacked["suite"] == "pgd(steps=3, target=random) + fgsm"
    assert len(verdict(command, f"{line} --masking")["pgd_accuracy"]) == 9


def test_resume_finishes_a_run_that_has_no_verdict(command, npz):
    unshaken.train(None, npz, eps=0.1, epochs=1, out="a")
    assert "no verdict yet" in unshaken.report("a").read_text()
    assert verdict(command, "resume a") == json.loads(Path("a/evaluation.json").read_text())
    assert "no verdict yet" not in Path("a/report.html").read_text()


def test_names_stay_text_in_the_report(command, npz):
    npz.rename("<b>.npz")
    verdict(command, TRAIN.replace("toy", "<b>") + " --out <i>{{7*7}}")
    page = Path("<i>{{7*7}}/report.html").read_text()
    assert "&lt;i&gt;{{7*7}}" in page and "&lt;b&gt;.npz" in page and "<i>" not in page


def test_divergence_fails_without_a_traceback(command, npz):
    code, out, err = command(f"{TRAIN} --method at --lr 1e30")
    assert (code, out) == (1, "") and "diverged" in err


@pytest.mark.parametrize("kind", ["methods", "attacks", "suites", "models", "data", "studies"])
def test_every_listed_name_is_described(command, kind):
    names = verdict(command, f"list {kind}")
    assert names and all(summary and "\n" not in summary for summary in names.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --eps 8", '"8/255"'),
        ("train --method fats", "Did you mean 'fast'"),
        ("train --suite standrad", "Did you mean 'standard'"),
        ("train --suite transfer", "source"),
        ("train --data toy.npz", "eps must be given"),
        ("train --out toy.npz", "Cannot use"),
        ("train --config none.yaml", "Cannot read"),
        ("train --model none.py:build", "does not exist"),
        ("train --model toys:tiny_cn", "Did you mean 'tiny_cnn'"),
        ("train --model toys:Around", "needs arguments"),
        ("eval runs/none", "not a run folder"),
        ("eval toys:tiny_cnn --eps 0.1", "data must be given"),
        ("eval toys:tiny_cnn --data toy.npz --eps 0,1", "one number or two"),
        ("eval toys:tiny_cnn --data toy.npz --eps 0.1 --attack pgd:steps=[", "Write it as"),
        ("eval toys:tiny_cnn --data toy.npz --eps 0.1 --require 70", "--require"),
        ("resume .", "not a run folder"),
        ("list method", "Did you mean 'methods'"),
    ],
)
def test_bad_input_exits_with_2_and_a_short_message(command, npz, line, message):
    code, out, err = command(line)
    assert (code, out) == (2, "") and message in err and len(err) < 400
    assert list(Path().iterdir()) == [Path("toy.npz")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 5", "Did you mean 'epochs'"),
        ("epochs: yes", "must be a number"),
        ("lr: 0,1", "lr: "),
        ("epochs: 5\nepochs: 6", "set again in line 2"),
        ("epochs: [5", "not a valid config"),
        ("- epochs", "key: value"),
        ("", "key: value"),
        ("format: 4", "Upgrade unshaken"),
        ("parts: {atack: null}", "Did you mean 'attack'"),
        ("model: !!python/object/apply:os.getcwd []", "not a valid config"),
        ("parts: &a [*a]", "over the limit"),
        ("#" * 300_000, "over the limit"),
        ("parts: {loss: [{kind: custom, name: mine}]}", "Python code"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_explained(command, text, message):
    Path("run.yaml").write_text(text)
    code, _, err = command("train --config run.yaml")
    assert code == 2 and message in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(encoding):
    Path("run.yaml").write_bytes("lr: 1e-3\r\neps: 8/255  # é\r\n\r\nval: 0.1\r\n".encode(encoding))
    config = unshaken.config.Config(**read_config("run.yaml"))
    assert (config.lr, config.eps, config.val) == (0.001, 8 / 255, 0.1)
