"""The types that cross treadle's packages: the batch, a loss, a request, and weights in transit."""

from treadle.protocol.batch import DataProto
from treadle.protocol.broadcast import Broadcast, listening_store
from treadle.protocol.compute import on_compute_thread
from treadle.protocol.errors import SamplerLost, UserError
from treadle.protocol.generation import Completion, Request, Sampling, StopReason
from treadle.protocol.images import Image
from treadle.protocol.loss import Loss, Metrics
from treadle.protocol.options import option
from treadle.protocol.weights import BUCKET_BYTES, Bucket, SameProcess, Transport, Weights, as_bytes, buckets

__all__ = [
    "BUCKET_BYTES",
    "Broadcast",
    "Bucket",
    "Completion",
    "DataProto",
    "Image",
    "Loss",
    "Metrics",
    "Request",
    "SameProcess",
    "SamplerLost",
    "Sampling",
    "StopReason",
    "Transport",
    "UserError",
    "Weights",
    "as_bytes",
    "buckets",
    "listening_store",
    "on_compute_thread",
    "option",
]
