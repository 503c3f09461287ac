"""From names and files to modules that take pixels in [0, 1]."""

from unshaken.models.catalogue import ACTIVATIONS, ARCHITECTURES, build, usual_model
from unshaken.models.design import OTHER_FORMS, Design, portable_name, runs_code
from unshaken.models.inspection import (
    check_attackable,
    check_trains_on_one,
    count_classes,
    digest,
    parameter_type,
)
from unshaken.models.intake import Intake
from unshaken.models.layers import Standardise, Standardised
from unshaken.models.provenance import Provenance

__all__ = [
    "ACTIVATIONS",
    "ARCHITECTURES",
    "OTHER_FORMS",
    "Design",
    "Intake",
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
    "usual_model",
]
