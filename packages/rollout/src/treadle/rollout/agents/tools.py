"""Tools: what the model is told of them, and what it sees when it calls one."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.rollout.agents import formats, usercode
from treadle.rollout.agents.formats import Message
from treadle.rollout.agents.options import AgentOptions
from treadle.rollout.sandbox import Sandbox, ToolFailure

# A tool that names one of these gets it from the episode, and the model does not see it.
FROM_EPISODE = ("data_source", "ground_truth", "extra_info", "workspace")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[dict[str, Any], Mapping[str, Any]], Awaitable[Any]]  # takes the arguments and the episode
    needs: tuple[str, ...] = ()  # of `FROM_EPISODE`
    timed: bool = True  # the sandbox has a clock of its own, which does not count waiting

    @property
    def schema(self) -> Message:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def function_tool(function: Callable[..., Any]) -> Tool:
    """Its docstring describes it, and its type hints check and convert the arguments."""
    import pydantic

    parameters = inspect.signature(function, eval_str=True).parameters
    # By alias, since pydantic keeps names such as `json` and `schema` for itself.
    fields: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if name not in FROM_EPISODE:
            if parameter.annotation is parameter.empty:
                raise TypeError(f"the parameter {name!r} has no type hint")
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"of_{name}"] = (parameter.annotation, default)
    config = pydantic.ConfigDict(extra="forbid", alias_generator=lambda name: name.removeprefix("of_"))
    model = pydantic.create_model(function.__name__, __config__=config, **fields)
    schema = model.model_json_schema()
    for entry in (schema, *schema["properties"].values()):
        entry.pop("title", None)
    del schema["additionalProperties"]
    needs = tuple(name for name in parameters if name in FROM_EPISODE)

    async def run(arguments: dict[str, Any], episode: Mapping[str, Any]) -> Any:
        try:
            checked = {name.removeprefix("of_"): value for name, value in model.model_validate(arguments)}
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
            raise ValueError("; ".join(problems)) from None
        return await usercode.call(function, **checked, **{name: episode[name] for name in needs})

    description = inspect.getdoc(function) or function.__name__
    return Tool(function.__name__, description, schema, run, needs, timed="workspace" not in needs)


def sandbox_tool(name: str, sandbox: Sandbox) -> Tool:
    """`python` uses the episode's workspace if it has one."""
    argument, description = {
        "python": ("code", "Runs a Python program, and returns what it prints. There is no network."),
        "shell": ("command", "Runs a bash command in /work, and returns what it prints. Files are kept."),
    }[name]

    async def run(arguments: dict[str, Any], episode: Mapping[str, Any]) -> str:
        if not isinstance(text := arguments.get(argument), str):
            raise ValueError(f"{argument} must be a string")
        return str(await getattr(episode["workspace"] or sandbox, name)(text))

    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return Tool(name, description, schema, run, ("workspace",) * (name == "shell"), timed=False)


async def answer_calls(
    calls: Sequence[Message], tools: Mapping[str, Tool], episode: Mapping[str, Any], options: AgentOptions
) -> tuple[list[Message], int]:
    """A message for each call, and how many are errors. Only a `ToolFailure` is raised."""

    async def answer(index: int, call: Message) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if index >= options.max_calls:
            raise ValueError(f"only {options.max_calls} calls of a reply are run")
        if not formats.is_readable(call):
            raise ValueError("a call must be valid JSON, with a name and an object of arguments")
        if name not in tools:
            raise ValueError(f"there is no tool {name!r}; the tools are {', '.join(tools)}")
        try:
            async with asyncio.timeout(options.tool_timeout if tools[name].timed else None) as clock:
                return as_text(await tools[name].run(arguments, episode))
        except TimeoutError as error:
            raise TimeoutError(
                f"no answer in {options.tool_timeout:g} s" if clock.expired() else error
            ) from None

    results = await asyncio.gather(*(answer(*pair) for pair in enumerate(calls)), return_exceptions=True)
    messages = []
    for call, result in zip(calls, results, strict=True):
        if isinstance(result, ToolFailure):
            raise result
        text = result if isinstance(result, str) else f"Error: {type(result).__name__}: {result}"
        about = {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append({"role": "tool", "content": shortened(text, options.output_chars), **about})
    return messages, sum(not isinstance(result, str) for result in results)


def as_text(value: Any) -> str:
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    )


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return (
        f"{text[: limit // 2]}\n[{len(text) - limit // 2 * 2} characters left out]\n{text[-(limit // 2) :]}"
    )
