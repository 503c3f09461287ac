"""Studies: YAML files that describe tables of experiments, and the code that runs them."""

from unshaken.studies.api import Outcome, reproduce
from unshaken.studies.format import summaries

__all__ = ["Outcome", "reproduce", "summaries"]
