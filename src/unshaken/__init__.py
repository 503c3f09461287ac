"""Train adversarially robust image classifiers, and measure them, quickly and truthfully."""

from typing import TYPE_CHECKING, Any

from unshaken.errors import InputError, Interrupted, TrainingError

if TYPE_CHECKING:
    from unshaken.deployment import attack_pictures, export, predict, robustbench
    from unshaken.evaluation.api import attack, evaluate
    from unshaken.evaluation.masking import masking_curves
    from unshaken.evaluation.result import Evaluation
    from unshaken.findings import Finding
    from unshaken.methods import parts
    from unshaken.methods.method import Method
    from unshaken.methods.presets import method
    from unshaken.models import Standardise
    from unshaken.reports import report
    from unshaken.runs import load
    from unshaken.studies import reproduce
    from unshaken.threats import Threat
    from unshaken.training.api import resume, train
    from unshaken.training.callbacks import Epoch
    from unshaken.training.loop import Run
    from unshaken.training.trainer import Trainer

__version__ = "0.3.0"

__all__ = [
    "Epoch",
    "Evaluation",
    "Finding",
    "InputError",
    "Interrupted",
    "Method",
    "Run",
    "Standardise",
    "Threat",
    "Trainer",
    "TrainingError",
    "attack",
    "attack_pictures",
    "evaluate",
    "export",
    "load",
    "masking_curves",
    "method",
    "parts",
    "predict",
    "report",
    "reproduce",
    "resume",
    "robustbench",
    "train",
]

# Imported on first use, so that `unshaken --help` need not wait for PyTorch.
_HOMES = {
    "Epoch": "training.callbacks",
    "Evaluation": "evaluation.result",
    "Finding": "findings",
    "Method": "methods.method",
    "Run": "training.loop",
    "Standardise": "models",
    "Threat": "threats",
    "Trainer": "training.trainer",
    "attack": "evaluation.api",
    "attack_pictures": "deployment",
    "evaluate": "evaluation.api",
    "export": "deployment",
    "load": "runs",
    "masking_curves": "evaluation.masking",
    "method": "methods.presets",
    "parts": "methods",
    "predict": "deployment",
    "report": "reports",
    "reproduce": "studies",
    "resume": "training.api",
    "robustbench": "deployment",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unshaken' has no attribute {name!r}")
    return getattr(__import__(f"unshaken.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__
