"""`Engine` runs and trains a model: actor, critic or reference."""

from treadle.engines.adapted import check_adapter_layout
from treadle.engines.engine import Engine
from treadle.engines.models import ModelOptions
from treadle.engines.options import EngineOptions, TrainOptions

__all__ = ["Engine", "EngineOptions", "ModelOptions", "TrainOptions", "check_adapter_layout"]
