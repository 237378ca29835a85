"""The types that cross treadle's packages: the batch, a loss, a request, and weights in transit."""

from treadle.protocol.batch import DataProto
from treadle.protocol.compute import on_compute_thread
from treadle.protocol.errors import UserError
from treadle.protocol.generation import Completion, Request, Sampling, StopReason
from treadle.protocol.loss import Loss, Metrics
from treadle.protocol.options import option
from treadle.protocol.weights import SameProcess, Transport, Weights

__all__ = [
    "Completion",
    "DataProto",
    "Loss",
    "Metrics",
    "Request",
    "SameProcess",
    "Sampling",
    "StopReason",
    "Transport",
    "UserError",
    "Weights",
    "on_compute_thread",
    "option",
]
