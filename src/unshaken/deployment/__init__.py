"""Use a trained model: export it, submit it, classify picture files, or attack them."""

from unshaken.deployment.exporting import export
from unshaken.deployment.inference import attack_pictures, predict
from unshaken.deployment.submission import robustbench

__all__ = ["attack_pictures", "export", "predict", "robustbench"]
