"""A request while it is being generated."""

import random
import sys
from collections.abc import Callable, Container

import numpy as np

from treadle.protocol import Completion, Request, StopReason, UserError


class Job:
    """`tokens` is the prompt and what has been generated; it may grow to `limit`."""

    def __init__(self, request: Request, limit: int) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.tokens = list(request.tokens)
        self.images = request.images
        self.positions: np.ndarray | None = None  # [3, limit], where images lie in a plane
        self.limit = limit
        self.random = random.Random(request.seed)
        self._prompt_length = len(self.tokens)
        self._logp: list[float] = []
        self._versions: list[int] = []
        self._routes: list[np.ndarray] = []
        self.routed = 0  # the tokens whose experts are noted
        # A token holds at least one byte. One more keeps a leading space from being stripped.
        self._stop_window = max((len(text.encode()) + 1 for text in self.sampling.stop), default=0)

    def append(self, token: int, logp: float, version: int) -> None:
        self.tokens.append(token)
        self._logp.append(logp)
        self._versions.append(version)

    def note_routes(self, routes: np.ndarray) -> None:
        """Takes the experts of the last tokens. One that is computed again keeps those that it first had."""
        if new := len(self.tokens) - self.routed:
            self.extend_routes(routes[-new:].copy())

    def extend_routes(self, routes: np.ndarray) -> None:
        """Takes the experts of the tokens that follow the first `routed`."""
        self._routes.append(routes)
        self.routed += len(routes)

    def stop_reason(self, stop_ids: frozenset[int], decode: Callable[[list[int]], str]) -> StopReason | None:
        """Why the last token ends the job, if it does."""
        if self.tokens[-1] in stop_ids:
            return "stop"
        if self._stop_window:
            tail = decode(self.tokens[max(self._prompt_length, len(self.tokens) - self._stop_window) :])
            if any(text in tail for text in self.sampling.stop):
                return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def completion(self, reason: StopReason) -> Completion:
        routes = np.concatenate(self._routes)[: len(self.tokens) - 1] if self._routes else None
        return Completion(self.tokens[self._prompt_length :], self._logp, self._versions, reason, routes)


def new_job(request: Request, running: Container[str], vocabulary: int, context: int | None) -> Job:
    """Refuses a request that the model cannot continue, or whose id is among those `running`."""
    length = len(request.tokens)
    limit = min(length + request.sampling.max_tokens, context or sys.maxsize)
    if request.id in running:
        raise ValueError(f"a request with the id {request.id!r} is already running")
    if not length or not 0 <= min(request.tokens) <= max(request.tokens) < vocabulary:
        raise ValueError(f"a prompt needs one or more token ids, each from 0 to {vocabulary - 1}")
    if length >= limit:
        raise UserError(f"A prompt of {length:,} tokens fills the model's context of {limit:,}.")
    return Job(request, limit)
