"""Reads verl's command lines as treadle's. `table.py` says what becomes of each key."""

from treadle.trainer.verl.checkpoints import refuse_checkpoint
from treadle.trainer.verl.translation import Translation, describe_table, translate

__all__ = ["Translation", "describe_table", "refuse_checkpoint", "translate"]
