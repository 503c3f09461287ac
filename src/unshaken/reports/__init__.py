"""Pages and plots, made from folders only."""

from unshaken.reports.page import report

__all__ = ["report"]
