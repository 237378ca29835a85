"""`Agent` plays episodes of several turns."""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from treadle.protocol import Sampling, UserError
from treadle.rollout.agents import usercode
from treadle.rollout.agents.chat import Chat, Message
from treadle.rollout.agents.endpoint import Endpoint
from treadle.rollout.agents.mcp_tools import mcp_tools
from treadle.rollout.agents.options import AgentOptions
from treadle.rollout.agents.session import Conversation, LimitReached, Session
from treadle.rollout.agents.tools import (
    FROM_EPISODE,
    Tool,
    answer_calls,
    as_text,
    function_tool,
    sandbox_tool,
    shortened,
)
from treadle.rollout.episode import Transcript
from treadle.rollout.rewards import Function, Score, as_figures, describe_error, load_function
from treadle.rollout.sampler import Sampler
from treadle.rollout.sandbox import Sandbox, ToolFailure


@dataclass(frozen=True)
class Task:
    """A row of the data."""

    messages: Sequence[Message]
    data_source: str = ""
    ground_truth: Any = None
    extra_info: dict[str, Any] = field(default_factory=dict)
    tokens: Sequence[int] | None = None  # of the messages and `Agent.schemas`, if they are known


@dataclass(frozen=True)
class Trajectory:
    rows: list[Transcript]  # one, unless the history was rewritten
    messages: list[Message]  # the conversation that holds the last reply
    response: str  # the last reply, without special tokens
    stop_reason: str  # stop, length, turns, context, timeout or failed
    counts: dict[str, int]  # turns, tool_calls and tool_errors
    score: Score | None  # the environment's or the agent's own
    failure: str | None  # a fault that is not the model's, so that the episode must not be trained on


class Agent:
    """Use it in `async with`, which loads and checks the user's code and connects to the servers."""

    def __init__(self, options: AgentOptions, chat: Chat, sandbox: Sandbox | None = None) -> None:
        self._options, self._chat = options, chat
        self._sandbox = sandbox or Sandbox()
        self._places = asyncio.Semaphore(options.concurrency)
        self._cleanup = contextlib.AsyncExitStack()
        self._files: dict[str, Any] = {}
        self._tools: dict[str, Tool] = {}
        self._needs: set[str] = set()  # of an episode's arguments

    async def __aenter__(self) -> Self:
        options = self._options
        async with self._cleanup:
            await self._open_tools()
            self.schemas = [tool.schema for tool in self._tools.values()]
            if options.environment:
                with _loading("environment", options.environment):
                    self._environment = self._load(options.environment)
                    self._check(self._environment.reset, "self", "messages", *FROM_EPISODE)
                    inspect.signature(self._environment.step).bind("self", "reply")
                    inspect.signature(self._environment).bind()
            if options.function:
                with _loading("function", options.function):
                    self._function = self._load(options.function)
                    self._check(self._function, "base_url", "api_key", "messages", *FROM_EPISODE)
                self._endpoint = await self._cleanup.enter_async_context(Endpoint())
            if "workspace" in self._needs:
                await self._sandbox.check(workspaces=True)
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    @property
    def needs_answer(self) -> bool:
        return "ground_truth" in self._needs

    async def play(self, sampler: Sampler, task: Task, sampling: Sampling, seed: int) -> Trajectory:
        """Plays one episode. A sampler's error is raised, and any other is the trajectory's `failure`."""
        session = Session(sampler, self._chat, self._options, sampling, seed)
        score, failure, clock = None, None, None
        try:
            async with self._places, self._workspace() as workspace:
                # The episodes of a group share the task, and users' code may change what it is given.
                episode = {name: copy.deepcopy(getattr(task, name)) for name in self._needs - {"workspace"}}
                episode["workspace"] = workspace
                async with asyncio.timeout(self._options.timeout) as clock:
                    play = self._run_function if self._options.function else self._converse
                    score = await play(session, task, episode)
                if workspace and workspace.failure:  # agents often catch whatever their tools raise
                    raise workspace.failure
        except Exception as error:
            session.stop_reason, score, failure = "failed", None, describe_error(error)
            if clock and clock.expired():
                session.stop_reason = "timeout"
                failure = f"the episode took over agent.timeout ({self._options.timeout:g} s)"
        if session.error:
            raise session.error
        if not failure and not session.rows:
            cause = session.bad_request or f"the stop reason is {session.stop_reason}"
            failure = f"the model never replied: {cause}"
        response = self._chat.tokenizer.decode(session.reply_tokens, skip_special_tokens=True)
        counts = {name: getattr(session, name) for name in ("turns", "tool_calls", "tool_errors")}
        return Trajectory(
            session.rows, session.messages, response, session.stop_reason, counts, score, failure
        )

    async def _converse(self, session: Session, task: Task, episode: dict[str, Any]) -> Score | None:
        """A reply with calls is answered by the tools, and any other by the environment."""
        messages, prompt = list(task.messages), task.tokens
        conversation, rewards = Conversation(self.schemas), []
        async with contextlib.AsyncExitStack() as cleanup:
            if self._options.environment:
                world = await usercode.call(self._environment)
                if hasattr(world, "close"):
                    cleanup.push_async_callback(usercode.call, world.close)
                if (
                    opening := await usercode.call(world.reset, **usercode.taken(world.reset, episode))
                ) is not None:
                    messages, prompt = _opened(messages, as_text(opening)), None
            with contextlib.suppress(LimitReached):
                while True:
                    reply = await session.reply(conversation, messages, prompt=prompt)
                    prompt = None
                    rewards.append(0.0)
                    if calls := reply.get("tool_calls"):
                        session.check_limits()  # nobody would read the answers
                        messages, errors = await answer_calls(calls, self._tools, episode, self._options)
                        session.tool_errors += errors
                        continue
                    if not self._options.environment:
                        break
                    observation, rewards[-1], done = _stepped(
                        await usercode.call(world.step, reply["content"])
                    )
                    if done:
                        break
                    text = shortened(as_text(observation), self._options.output_chars)
                    messages = [{"role": "user", "content": text}]
        return (
            as_figures({"score": sum(rewards), "turn_rewards": rewards})
            if self._options.environment
            else None
        )

    async def _run_function(self, session: Session, _: Task, episode: dict[str, Any]) -> Score | None:
        async with self._endpoint.serving(session) as access:
            offered = episode | {"base_url": access.base_url, "api_key": access.api_key}
            try:
                result = await usercode.call(self._function, **usercode.taken(self._function, offered))
            except Exception as error:
                # To leave out the episodes that run into a limit would hide that they are bad.
                if not session.refused or isinstance(error, ToolFailure):
                    raise
                result = 0
        return None if result is None else as_figures(result)

    def _workspace(self) -> contextlib.AbstractAsyncContextManager[Any]:
        return self._sandbox.workspace() if "workspace" in self._needs else contextlib.nullcontext()

    async def _open_tools(self) -> None:
        tools = []
        for named in self._options.tools:
            if named in ("python", "shell"):
                await self._sandbox.check()
                tools.append(sandbox_tool(str(named), self._sandbox))
            else:
                with _loading("tools", named):
                    tools.append(function_tool(self._load(named)))
        for server in self._options.mcp:
            tools += await self._cleanup.enter_async_context(mcp_tools(server))
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"agent.tools: two tools are named {tool.name!r}.")
            self._needs.update(tool.needs)
        if tools:
            self._chat.check_tools()

    def _load(self, named: Function) -> Any:
        if isinstance(named, str) and ":" not in named:
            raise ValueError("name it as file.py:name or package.module:name")
        return load_function(named, self._files) if isinstance(named, str) else named

    def _check(self, function: Callable[..., Any], *offered: str) -> None:
        """Notes which of the `offered` arguments `function` takes, and raises if it needs others."""
        arguments = usercode.taken(function, dict.fromkeys(offered))
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise TypeError(f"{error}. It is called by keyword, with any of {', '.join(offered)}.") from None
        self._needs |= arguments.keys() & {"messages", *FROM_EPISODE}


def _stepped(result: Any) -> tuple[Any, float, bool]:
    match result:
        case [observation, reward, done] if hasattr(reward, "__float__"):
            return observation, float(reward), done
    raise TypeError(f"step must return a message, a number and whether it is done, not {result!r:.200}")


def _opened(messages: list[Message], opening: str) -> list[Message]:
    """Many templates refuse two messages of the user in a row."""
    if messages and messages[-1]["role"] == "user":
        *messages, last = messages
        opening = f"{last['content']}\n\n{opening}"
    return [*messages, {"role": "user", "content": opening}]


@contextlib.contextmanager
def _loading(key: str, named: Function) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"agent.{key}: cannot load {named}: {describe_error(error)}") from None
