"""Studies: tables and figures that a data file describes, and the work that fills them in."""

from unshaken.studies.api import Outcome, reproduce
from unshaken.studies.format import summaries

__all__ = ["Outcome", "reproduce", "summaries"]
