"""An episode is an async function that appends to a transcript."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from treadle.protocol import Completion, Image, Request, Sampling, StopReason
from treadle.rollout.sampler import Sampler


@dataclass
class Transcript:
    """The tokens of an episode, with who wrote each. The first four lists have an entry for each."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)  # 0 where not sampled
    versions: list[int] = field(default_factory=list)  # -1 where not sampled
    stop_reason: StopReason | None = None
    routes: np.ndarray | None = field(default=None, compare=False)  # of the first tokens, for router replay
    images: Sequence[Image] = ()
    turns: list[int] = field(default_factory=list, compare=False)  # for each reply, its place in the episode

    def observe(self, tokens: Sequence[int]) -> None:
        """Appends tokens that the model is shown."""
        self.tokens += tokens
        self.sampled += [False] * len(tokens)
        self.logp += [0.0] * len(tokens)
        self.versions += [-1] * len(tokens)

    def act(self, completion: Completion) -> None:
        """Appends tokens that the model chose."""
        self.tokens += completion.tokens
        self.sampled += [True] * len(completion.tokens)
        self.logp += completion.logp
        self.versions += completion.versions
        self.stop_reason = completion.stop_reason
        if completion.routes is not None:  # earlier turns keep the experts that they were sampled with
            known = completion.routes[:0] if self.routes is None else self.routes
            self.routes = np.concatenate([known, completion.routes[len(known) :]])

    @property
    def response(self) -> list[int]:
        """Everything from the first sampled token on."""
        return self.tokens[self.sampled.index(True) :] if True in self.sampled else []


async def single_answer(
    sampler: Sampler, prompt: Sequence[int], sampling: Sampling, seed: int, images: Sequence[Image] = ()
) -> Transcript:
    """The shortest episode: a prompt and one response."""
    transcript = Transcript(images=images)
    transcript.observe(prompt)
    transcript.act(await sampler.generate(Request(prompt, sampling, seed, images=images)))
    return transcript
