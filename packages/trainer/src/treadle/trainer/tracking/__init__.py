"""Sends a run's metrics to trackers, and keeps secrets out of all that a run writes. It imports no torch."""

from treadle.trainer.tracking.secrets import HIDDEN, Secrets
from treadle.trainer.tracking.trackers import Trackers, is_installed

__all__ = ["HIDDEN", "Secrets", "Trackers", "is_installed"]
