"""From names and files to modules that take pixels in [0, 1]."""

from unshaken.models.catalogue import ACTIVATIONS, ARCHITECTURES, build, usual_model
from unshaken.models.code import import_model, names_code, portable_name
from unshaken.models.inspection import check_attackable, count_classes, digest, parameter_type
from unshaken.models.layers import Standardise
from unshaken.models.weights import load_weights, read_weights

__all__ = [
    "ACTIVATIONS",
    "ARCHITECTURES",
    "Standardise",
    "build",
    "check_attackable",
    "count_classes",
    "digest",
    "import_model",
    "load_weights",
    "names_code",
    "parameter_type",
    "portable_name",
    "read_weights",
    "usual_model",
]
