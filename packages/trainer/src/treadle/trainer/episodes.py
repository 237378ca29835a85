"""Plays and scores the episodes of a group, beside a sampler."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from treadle.engines import Engine, ModelOptions, models
from treadle.protocol import DataProto, Image, Sampling, UserError, on_compute_thread
from treadle.rollout import (
    Agent,
    Chat,
    RewardFailure,
    Rewards,
    Sampler,
    Sandbox,
    Score,
    Task,
    Trajectory,
    Transcript,
    single_answer,
)
from treadle.rollout.rewards import Batcher, Siblings, add_up
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import Conversations, Inputs, Prompt, longest_conversation, read_inputs
from treadle.trainer.data.pictures import decode
from treadle.trainer.tasks import all_of


@dataclass(frozen=True)
class Episode:
    group: int
    prompt: Prompt
    rows: list[Transcript]  # one, unless an agent rewrote its history
    response: str  # the last reply
    score: Score | None  # None if the episode or its reward failed
    failure: str | None
    stop_reason: str = "stop"
    counts: dict[str, int] = field(default_factory=dict)  # of an agent's turns and calls
    messages: Sequence[dict[str, Any]] = ()  # of an agent's conversation


class Episodes:
    """Use it in `async with`, which loads and checks the rewards, the tools and the agent.

    Each episode is scored as soon as it ends, while the others go on.
    """

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._cleanup = contextlib.AsyncExitStack()
        self._agent: Agent | None = None
        self._classifier: Engine | None = None

    async def __aenter__(self) -> Self:
        config = self._config
        async with self._cleanup:
            enter = self._cleanup.enter_async_context
            sandbox = await enter(Sandbox(config.sandbox))
            logits = Batcher(self._classify, config.classifier.concurrency)
            self._cleanup.push_async_callback(logits.close)
            judges: dict[str, Any] = {"judge": config.judge, "classifier": config.classifier}
            self._rewards = await enter(Rewards(config.reward, sandbox=sandbox, logits=logits, **judges))
            if config.agent.enabled:
                options = replace(config.agent, context_tokens=longest_conversation(config))
                chat = Chat(self._tokenizer, options.call_format, config.data.chat_template_kwargs)
                self._agent = await enter(Agent(options, chat, sandbox))
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def read_inputs(self, say: Callable[[str], None], needs: Needs | None = None) -> Inputs:
        """The data, as these episodes need it. A row that its reward could not score raises `UserError`."""
        agent, needs = self._agent, needs or Needs()
        inputs = read_inputs(
            self._config,
            needs.columns,
            say,
            needs_answer=needs.answers or self._rewards.needs_answer or bool(agent and agent.needs_answer),
            tokenizer=self._tokenizer,
            tools=agent.schemas if agent else (),
        )
        for place, source, has_answer, columns in inputs.kinds:
            try:
                await self._rewards.check(source, has_answer=has_answer, columns=columns)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
        return inputs

    async def score_text(self, prompt: Prompt, response: str) -> Score:
        """What `reward.function` gives a response that no sampler wrote. Raises `RewardFailure`."""
        messages = [*prompt.messages, {"role": "assistant", "content": response}]
        ids = self._tokenizer.encode(response, add_special_tokens=False, verbose=False)
        return await self._rewards.score(**self._arguments(prompt, response, messages, ids, 0))

    async def load_classifier(self, device: torch.device) -> None:
        """Each sampler's worker has a copy of its own, so that scoring waits for no other process."""
        options = self._config.classifier
        if options.path and options.backend == "engine" and not self._classifier:
            model = ModelOptions(
                path=options.path, dtype=self._config.model.dtype, trust_remote_code=options.trust_remote_code
            )
            self._classifier = await on_compute_thread(Engine, model, head="score", device=device)

    async def play(
        self,
        sampler: Sampler,
        group: int,
        prompt: Prompt,
        samplings: Sequence[Sampling],
        seed: object,
        needs: Needs | None,
    ) -> list[Episode]:
        """A score without the entries that the algorithm reads counts as failed."""
        required = (*needs.reward_parts, *filter(None, [needs.filter_by])) if needs else ()
        task = Task(
            prompt.messages,
            prompt.data_source,
            prompt.ground_truth,
            prompt.extra_info,
            prompt.tokens.tolist(),
        )

        images = await on_compute_thread(self._process, prompt) if prompt.images else ()
        play = self._agent.play if self._agent else functools.partial(self._answer, images)

        siblings = Siblings(len(samplings))

        async def one(sample: int, sampling: Sampling) -> Episode:
            played = await play(sampler, task, sampling, _hash(seed, group, sample))
            try:
                score, failure = await self._score(prompt, played, required, siblings, sample), None
            except RewardFailure as error:
                score, failure = None, str(error)
            rest = (played.stop_reason, played.counts, played.messages if self._agent else ())
            return Episode(group, prompt, played.rows, played.response, score, failure, *rest)

        episodes = await all_of(one(*each) for each in enumerate(samplings))
        return [*episodes, self._given_answer(group, prompt, images)] if needs and needs.answers else episodes

    def _given_answer(self, group: int, prompt: Prompt, images: Sequence[Image]) -> Episode:
        """The data's answer, as if the model had written it."""
        reply, row = self._conversations.answer(prompt), Transcript(images=images)
        row.observe([*prompt.tokens.tolist(), *reply])
        row.sampled[-len(reply) :] = [True] * len(reply)
        return Episode(group, prompt, [row], str(prompt.ground_truth), {"score": math.inf}, None)

    @functools.cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._config, self._tokenizer)

    @functools.cached_property
    def _processor(self) -> models.ImageProcessor:
        return models.ImageProcessor(self._config.model)

    def _process(self, prompt: Prompt) -> list[Image]:
        """Once for a group, whose rows all refer to the same arrays."""
        png = self._config.rollout.backend != "native"
        return [self._processor(picture, png=png) for picture in decode(prompt.place, prompt.images)]

    async def _answer(
        self, images: Sequence[Image], sampler: Sampler, task: Task, sampling: Sampling, seed: int
    ) -> Trajectory:
        row = await single_answer(sampler, task.tokens or (), sampling, seed, images)
        response = self._tokenizer.decode(row.response, skip_special_tokens=True)
        messages = [*task.messages, {"role": "assistant", "content": response}]
        return Trajectory([row], messages, response, str(row.stop_reason), {}, None, None)

    def _arguments(
        self, prompt: Prompt, response: str, messages: Sequence[Any], ids: list[int], step: int
    ) -> dict[str, Any]:
        steps = self._config.run.steps
        return {
            "data_source": prompt.data_source,
            "solution_str": response,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info,
            "messages": messages,
            "columns": prompt.row,
            "prompt": prompt.messages[0]["content"] if prompt.is_text else prompt.messages,
            "completion_ids": ids,
            "progress": {"global_step": step, "max_steps": steps} if steps else {"global_step": step},
        }

    async def _score(
        self, prompt: Prompt, played: Trajectory, required: Sequence[str], siblings: Siblings, sample: int
    ) -> Score:
        if played.failure:
            siblings.ended(sample, None)
            raise RewardFailure(played.failure)
        score = played.score
        if self._config.reward.functions:
            ids = [token for row in played.rows for token in row.response]
            step = max([0, *(row.versions[-1] for row in played.rows)])  # the weights' version
            siblings.ended(
                sample, call := self._arguments(prompt, played.response, played.messages, ids, step)
            )
            given = await self._rewards.score(**call, together=functools.partial(siblings.together, sample))
            score = add_up([("agent", 1, score), ("function", 1, given)]) if score else given
        if not self._config.has_reward:
            return {"score": 0.0}
        if not score:
            raise RewardFailure("agent.function returned no reward, and there is no reward.function")
        if missing := [name for name in required if name not in score]:
            raise RewardFailure(f"it gave no finite {missing[0]!r}, which the algorithm reads")
        return score

    async def _classify(self, rows: list[list[int]]) -> list[list[float]]:
        assert self._classifier
        batch = DataProto.from_lists({"tokens": rows}, {})
        return (await on_compute_thread(self._classifier.infer, batch, ["score"]))["score"].tolist()


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
