"""Applies `algos`, and users' own functions, to batches as the config says."""

from treadle.trainer.objective.checks import check_objective, check_warmup
from treadle.trainer.objective.objective import Objective
from treadle.trainer.objective.options import AlgorithmOptions, CorrectionOptions

__all__ = ["AlgorithmOptions", "CorrectionOptions", "Objective", "check_objective", "check_warmup"]
