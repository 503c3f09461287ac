"""What the commands do: the library's calls, strung together."""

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
from unshaken.training import presets
from unshaken.training.api import resume, train_from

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
    """Evaluate any model. A finished run that is judged as it stands keeps its first verdict."""
    run = candidate.run
    plain = candidate == Candidate(candidate.model, network=candidate.network)
    if run and plain and not options.keys() - {"device"} and run.facts().finished:
        return _judge_run(run.path, candidate.network, options.get("device", "auto"), display)
    result = evaluate(candidate, **options, progress=display.shown)
    if "out" in options:
        display.say(f"Report: {report(options['out'])}")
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
    displaced = {"method": "parts", "model": "activation", "epochs": "minutes", "minutes": "epochs"}
    stale = {displaced[key] for key in displaced if flags.get(key, file.get(key)) != file.get(key)}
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
    if not (folder / VERDICT).exists():
        with files.claimed(folder):
            save_verdict(result, folder)
    if not (folder / "report.html").exists():
        display.say(f"Report: {report(folder)}")
    return result
