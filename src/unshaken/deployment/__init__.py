"""A finished model at work: exported to a file, labelling new pictures, or attacked on them."""

from unshaken.deployment.exporting import export
from unshaken.deployment.inference import attack_pictures, predict

__all__ = ["attack_pictures", "export", "predict"]
