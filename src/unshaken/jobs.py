"""What the commands do: the library's calls, strung together."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from unshaken import attacks, models
from unshaken.data import NAMED_DATA, open_data
from unshaken.errors import InputError, choose
from unshaken.evaluation import suites
from unshaken.evaluation.api import evaluate
from unshaken.evaluation.request import Candidate
from unshaken.evaluation.result import Evaluation
from unshaken.evaluation.store import VERDICT, save_verdict
from unshaken.progress import Display
from unshaken.reports import report
from unshaken.runs import Config, RunFolder, files, read_config
from unshaken.runs.config import FROM_PYTHON
from unshaken.runtime.hardware import on_this_machine
from unshaken.training import presets
from unshaken.training.api import resume, train_from
from unshaken.training.plan import FLAT

TEST_SHARE = 0.1  # held out for the verdict when the data has no test split


def train_and_judge(
    config_file: Path | None, flags: Mapping[str, Any], display: Display
) -> Evaluation:
    """Train, evaluate on test images, and write the report. Flags override the file."""
    values = _merge(read_config(config_file) if config_file else {}, flags)
    out = values.pop("out", None)
    config = Config(**values)
    suites.entries(config.suite)
    if config.test is None and config.data != FROM_PYTHON:
        config = config if open_data(config.data).has_test_split else config.but(test=TEST_SHARE)
    folder = Path(str(out)).expanduser() if out else _free_folder(config)
    run = train_from(config, folder, display)
    return _judge_run(folder, run.model, config.device, display)


def resume_and_judge(folder: Path, flags: Mapping[str, Any], display: Display) -> Evaluation:
    run = resume(folder, **flags, progress=display.shown)
    return _judge_run(folder, run.model, flags.get("device", "auto"), display)


def judge(candidate: Candidate, display: Display, **options: Any) -> Evaluation:
    """Evaluate any model. A finished run that has no verdict yet keeps its standard one."""
    result = evaluate(candidate, **options, progress=display.shown)
    as_it_stands = candidate == Candidate(candidate.model, network=candidate.network)
    if "out" in options:
        display.say(f"Report: {report(options['out'])}")
    elif (run := candidate.run) and as_it_stands and options.keys() <= {"device"}:
        _keep_first_verdict(result, run, display)
    return result


def suite_from_flags(suite: list[str], attack: list[str]) -> list[suites.SuiteEntry]:
    """Each of `attack` is NAME, or NAME:KEY=VALUE,KEY=VALUE with the attack's own options."""
    entries: list[suites.SuiteEntry] = [*suite]
    for text in attack:
        name, _, options = text.partition(":")
        try:
            values = yaml.safe_load("{" + options.replace("=", ": ") + "}")
        except yaml.YAMLError:
            raise InputError(
                f"Cannot read {text!r}. Write it as pgd:steps=50,restarts=2."
            ) from None
        entries.append(attacks.named(name, **{str(key): value for key, value in values.items()}))
    return entries


def catalogue(kind: str) -> dict[str, str]:
    """Names, each with a line about it."""
    kinds = {
        "methods": presets.SUMMARIES,
        "attacks": {
            name: (attack.__doc__ or "").strip() for name, attack in attacks.ATTACKS.items()
        },
        "suites": suites.SUITES,
        "models": {name: summary for name, (_, summary) in models.ARCHITECTURES.items()},
        "data": NAMED_DATA,
    }
    return choose("list", kind, kinds)


def _merge(file: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag also displaces what the file says only about the thing that the flag replaces."""
    belongs_to, rivals = {"parts": "method", "activation": "model"}, ("epochs", "minutes")
    replaced = {key for key in flags if file.get(key) not in (None, flags[key])}
    stale = {key for key, owner in belongs_to.items() if owner in replaced}
    stale |= set(rivals) if flags.keys() & rivals else set()
    if "format" in file:  # a saved config also holds what was chosen for that method and machine
        file |= on_this_machine(str(file.get("device", "auto")), str(file.get("precision", "auto")))
        if "parts" in stale and (old := presets.PRESETS.get(str(file.get("method")))):
            stale |= {key for key in FLAT if file.get(key) == getattr(old, key)}
    return {key: value for key, value in file.items() if key not in stale} | dict(flags)


def _free_folder(config: Config) -> Path:
    stem = f"{Path(config.data).stem}-{Path(config.method).name}"
    folder, number = Path("runs", stem), 1
    while folder.exists():
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder


def _judge_run(
    folder: Path, network: nn.Module | str | None, device: str, display: Display
) -> Evaluation:
    config = RunFolder(folder).config()
    result = evaluate(
        Candidate(folder, network=network),
        suite=config.suite,
        seed=config.seed,
        device=device,
        progress=display.shown,
    )
    _keep_first_verdict(result, RunFolder(folder), display)
    return result


def _keep_first_verdict(result: Evaluation, run: RunFolder, display: Display) -> None:
    kept = (run.path / VERDICT).exists() and (run.path / "report.html").exists()
    if not kept and run.facts().finished and os.access(run.path, os.W_OK):
        with files.claimed(run.path):
            if not (run.path / VERDICT).exists():
                save_verdict(result, run.path)
            display.say(f"Report: {report(run.path)}")
