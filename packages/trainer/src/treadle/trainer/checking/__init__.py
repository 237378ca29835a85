"""Checks a config and its data, and says what a run would meet, without loading weights."""

from treadle.trainer.checking.choosing import choose_app
from treadle.trainer.checking.rehearsal import rehearse

__all__ = ["choose_app", "rehearse"]
