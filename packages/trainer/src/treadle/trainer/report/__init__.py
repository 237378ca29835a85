"""Makes one HTML page of some runs' folders, and finds what ails a run. It imports no torch."""

from treadle.trainer.report.illnesses import Doctor
from treadle.trainer.report.page import Report, write_report
from treadle.trainer.report.reading import ReportError, SavedRun
from treadle.trainer.report.terminal import as_text

__all__ = ["Doctor", "Report", "ReportError", "SavedRun", "as_text", "write_report"]
