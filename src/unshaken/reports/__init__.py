"""HTML reports and tables, built only from the files in run and evaluation folders."""

from unshaken.reports.page import REPORT, report

__all__ = ["REPORT", "report"]
