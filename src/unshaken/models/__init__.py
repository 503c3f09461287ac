"""Build or load models, by name or from files, as modules that take pixels in [0, 1]."""

from unshaken.models.catalogue import ACTIVATIONS, ARCHITECTURES, build
from unshaken.models.inspection import (
    check_attackable,
    check_trains_on_one,
    count_classes,
    digest,
    parameter_type,
)
from unshaken.models.layers import Standardise, Standardised
from unshaken.models.preprocessing import Preprocessing
from unshaken.models.provenance import Provenance
from unshaken.models.spec import OTHER_FORMS, ModelSpec, portable_name, runs_code

__all__ = [
    "ACTIVATIONS",
    "ARCHITECTURES",
    "OTHER_FORMS",
    "ModelSpec",
    "Preprocessing",
    "Provenance",
    "Standardise",
    "Standardised",
    "build",
    "check_attackable",
    "check_trains_on_one",
    "count_classes",
    "digest",
    "parameter_type",
    "portable_name",
    "runs_code",
]
