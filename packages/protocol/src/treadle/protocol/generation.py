"""What a sampler is asked, and what it answers."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from treadle.protocol.images import Image
from treadle.protocol.options import option

# "stop" is an end-of-sequence id or a stop string; "length" is `max_tokens` or a full context.
StopReason = Literal["stop", "length", "aborted"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn, and when to stop."""

    max_tokens: int = option(512, "The most new tokens in a response.", ge=1)
    temperature: float = option(1.0, "Divides the logits; 0 takes the likeliest token.", ge=0)
    top_p: float = option(1.0, "Draw from the likeliest tokens that reach this probability.", gt=0, le=1)
    top_k: int | None = option(None, "Draw from this many likeliest tokens; null for all.", ge=1)
    stop: tuple[str, ...] = option((), "Strings that end a response. Their tokens are kept.")
    router_replay: bool = option(False, "Note each token's experts, and train the actor with the same ones.")

    def __post_init__(self) -> None:
        if isinstance(self.stop, str) or "" in self.stop:
            raise ValueError("stop must be a list of strings, none of them empty")


@dataclass(frozen=True)
class Request:
    """One continuation of `tokens`. The same seed gives the same random numbers, in any batch."""

    tokens: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    affinity: str | None = None  # requests with the same one go to the replica that has their cache
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Completion:
    """The new tokens, with the id that ended them."""

    tokens: list[int]
    logp: list[float]  # after temperature (1 when greedy), before top-p and top-k
    versions: list[int]  # of the weights that chose each token
    stop_reason: StopReason
    # With `router_replay`, the experts of the prompt's tokens and of all new ones but the last.
    routes: np.ndarray | None = field(default=None, compare=False)  # [tokens, layers, k]
