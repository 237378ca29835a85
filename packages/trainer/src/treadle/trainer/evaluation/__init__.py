"""Measures scored responses: mean@k, pass@k and majority vote, with confidence intervals."""

from treadle.trainer.evaluation.options import EvalOptions, FileConfig
from treadle.trainer.evaluation.report import Report
from treadle.trainer.evaluation.responses import scored_rows, written_rows

__all__ = ["EvalOptions", "FileConfig", "Report", "scored_rows", "written_rows"]
