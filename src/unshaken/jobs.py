"""The work of each command, as a sequence of the library's calls."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from torch import nn

from unshaken import attacks, models
from unshaken.config import ClassOrder, Config, ModelOptions, ResolvedConfig
from unshaken.data import NAMED_DATA
from unshaken.distributed import join_world
from unshaken.errors import Interrupted, choose
from unshaken.evaluation import suites
from unshaken.evaluation.api import evaluate
from unshaken.evaluation.result import Evaluation
from unshaken.evaluation.store import VERDICT, save_verdict
from unshaken.methods import presets
from unshaken.progress import Display
from unshaken.reports import REPORT, report
from unshaken.runs import RunFolder, files, read_config
from unshaken.runs.config_file import read_yaml
from unshaken.runs.loaded_model import LoadedModel
from unshaken.runtime.hardware import on_this_machine
from unshaken.runtime.signals import stopping_at_signals
from unshaken.settings import Role
from unshaken.training import fine_tuning
from unshaken.training.api import resume, train_from
from unshaken.training.checkpoints import how_to_continue
from unshaken.training.method_choice import saved_method, short_name
from unshaken.training.output_folder import OutputFolder
from unshaken.training.plan import Objects
from unshaken.user_code import portable


def train_and_evaluate(
    config_file: Path | None, flags: Mapping[str, Any], display: Display
) -> Evaluation:
    """Train, evaluate on test images, and write the report. Flags override the file."""
    given = {key: value for key, value in flags.items() if key != "trust"}  # no file may grant it
    values = _merge(read_config(config_file) if config_file else {}, given)
    out = values.pop("out", None)
    config = Config(**values)
    suites.entries(config.suite)
    folder = Path(str(out)).expanduser() if out else _usual_folder(config)
    output = OutputFolder(folder, numbered=not out, last_file=REPORT)
    objects = Objects(trust=flags.get("trust", False), verdict_follows=True)
    run = train_from(config, output, objects, join_world(), display.shown)
    assert run.folder is not None
    return _evaluate_run(run.folder, run.model, config.device, display)


def resume_and_evaluate(folder: Path, flags: Mapping[str, Any], display: Display) -> Evaluation:
    run = resume(folder, **flags, progress=display.shown)
    return _evaluate_run(folder, run.model, flags.get("device", "auto"), display, flags.get("data"))


def evaluate_model(model: str, display: Display, **options: Any) -> Evaluation:
    """Evaluate any model. A finished run that has no verdict yet keeps its standard one."""
    result = evaluate(model, **options, progress=display.shown)
    if "out" in options:
        display.say(f"Report: {join_world().on_leader(lambda: report(options['out']))}")
    elif (
        (run := LoadedModel(model).run)
        and options.keys() <= {"device", "network", "trust"}
        and run.info().hashes.get("test") in (None, result.data["sha256"])
    ):
        _keep_first_verdict(result, run, display)
    return result


def labels_from_flag(text: str) -> dict[str, Any] | str:
    """Read `--labels`: a YAML or JSON file, NAME=CLASS,NAME=CLASS, or the name of an order."""
    if text in get_args(ClassOrder):
        return text
    if "=" not in text or os.path.isfile(text):  # noqa: PTH113 (Path raises on a long text)
        return read_yaml(text, as_text=True)
    pairs = (pair.partition("=") for pair in re.split(r",(?=[^,=]*=)", text))
    return {name.strip(): target.strip() for name, _, target in pairs}


def catalogue(kind: str) -> dict[str, str]:
    """The names that `unshaken list` shows, each with its summary."""
    from unshaken import studies  # which no other job should wait for

    kinds = {
        "methods": presets.SUMMARIES,
        "attacks": {
            name: (attack.__doc__ or "").strip() for name, attack in attacks.ATTACKS.items()
        },
        "suites": suites.SUITES,
        "models": {name: summary for name, (_, summary) in models.ARCHITECTURES.items()}
        | models.OTHER_FORMS,
        "studies": studies.summaries(),
        "data": {name: named.summary for name, named in NAMED_DATA.items()},
    }
    return choose("list", kind, kinds)


def _merge(file: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags override a file. One that replaces the model or method also drops their settings."""
    belongs_to = {"parts": "method", **dict.fromkeys(Config.about(Role.OF_MODEL), "model")}
    belongs_to["teacher_weights"] = "teacher"
    rivals = ("epochs", "minutes")
    if "threats" in flags or flags.keys() & {"eps", "norm"}:
        other = ("eps", "norm") if "threats" in flags else ("threats",)
        file = {key: value for key, value in file.items() if key not in other}
    replaced = {
        key
        for key in ("model", "method", "teacher")
        if key in flags and portable(str(file.get(key) or flags[key])) != portable(flags[key])
    }
    stale = {key for key, owner in belongs_to.items() if owner in replaced}
    stale |= set(rivals) if flags.keys() & rivals else set()
    if "format" in file:  # a saved config also holds what was chosen for that method and machine
        file |= on_this_machine(str(file.get("device", "auto")), str(file.get("precision", "auto")))
        if "parts" in stale and (old := presets.PRESETS.get(str(file.get("method")))):
            stale |= {k for k in Config.about(Role.OF_METHOD) if file.get(k) == getattr(old, k)}
            if file.get("fine_tune"):
                stale.add("lr")  # it was fitted to that method's optimiser
        if "model" in replaced or flags.keys() & {"weights", "fine_tune"}:
            file = _before_fine_tuning(file)
    return {key: value for key, value in file.items() if key not in stale} | dict(flags)


def _before_fine_tuning(file: dict[str, Any]) -> dict[str, Any]:
    """Drop from a saved config whether it fine-tuned, and whatever followed from that."""
    if not (preset := presets.PRESETS.get(str(file.get("method")))):
        return {key: value for key, value in file.items() if key != "fine_tune"}
    usual, tuned = preset.model_dump(mode="json"), file.get("fine_tune")

    def own(values: dict[str, Any]) -> dict[str, Any]:
        chosen = (key for key in fine_tuning.ADAPTED if tuned or values.get(key) == usual[key])
        dropped = {"fine_tune", *chosen}
        return {key: value for key, value in values.items() if key not in dropped}

    return own(file) | {"parts": own(file.get("parts") or {})}


def _usual_folder(config: Config) -> Path:
    name, _, _ = config.data.partition(":")
    stem = name if name in NAMED_DATA else Path(config.data).resolve().stem
    return Path("runs", f"{stem}-{short_name(config.method)}")


def _evaluate_run(
    folder: Path, network: nn.Module, device: str, display: Display, moved: str | None = None
) -> Evaluation:
    run, world = RunFolder(folder), join_world()
    config = run.config()
    try:
        with stopping_at_signals():
            result = evaluate(
                LoadedModel(folder, ModelOptions(network=network), moved, same_test_images=True),
                suite=config.suite,
                **_certificates(config),
                seed=config.seed,
                batch_size=config.micro_batch_size,
                device=device,
                progress=display.shown,
            )
    except Interrupted as stop:
        advice = how_to_continue(run.path, config, world)
        raise Interrupted(
            f"Stopped after training, which is saved. {advice}", stop.signal
        ) from None
    _keep_first_verdict(result, run, display)
    return result


def _certificates(config: ResolvedConfig) -> dict[str, Any]:
    """A method that trains for certificates gets them, unless the config says otherwise."""
    wanted = saved_method(config).certificates(config.eps)
    return {} if config.certify is False else wanted or {"certify": bool(config.certify)}


def _keep_first_verdict(result: Evaluation, run: RunFolder, display: Display) -> None:
    def keep() -> None:
        kept = (run.path / VERDICT).exists() and (run.path / REPORT).exists()
        if not kept and run.info().finished and os.access(run.path, os.W_OK):
            with files.claimed(run.path):
                if not (run.path / VERDICT).exists():
                    save_verdict(result, run.path)
                display.say(f"Report: {report(run.path)}")

    join_world().on_leader(keep)
