"""Pages and plots, made from folders only."""

from unshaken.reports.page import REPORT, report

__all__ = ["REPORT", "report"]
