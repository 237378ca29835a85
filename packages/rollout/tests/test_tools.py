import asyncio
import os
import sys
import threading
from typing import Literal

import psutil
import pytest
import tiny_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import QUESTION, Script, answers, call, play, sampled, tokenizer

from treadle.engines.models import ModelOptions
from treadle.protocol import SamplerLost, Sampling, UserError
from treadle.rollout import Agent, AgentOptions, Chat, NativeSampler, Task, ToolFailure
from treadle.rollout.agents import formats
from treadle.rollout.agents.tools import function_tool


def add(a: int, b: int = 2, note: str = "") -> int:
    """Adds two numbers."""
    return a + b


ADD = call("add", '{"a": 1}')
SCHEMAS = [function_tool(add).schema]


@pytest.mark.parametrize(
    ("template", "call_format", "end", "calls"),
    [
        ("qwen2_5", "hermes", "<|im_end|>", 2),
        ("qwen3", "hermes", "<|im_end|>", 2),
        ("qwen3_coder", "qwen3_coder", "<|im_end|>", 2),
        ("qwen3_5_think", "qwen3_coder", "<|im_end|>", 2),
        ("glm4moe", "glm", "<|observation|>", 2),
        ("glm4_7", "glm", "<|observation|>", 2),
        ("llama3_1", "llama", "<|eot_id|>", 1),
        ("mistral_nemo", "mistral", "</s>", 2),
        ("mistral_medium_3_5", "mistral", "</s>", 2),
        ("gptoss", "harmony", "<|call|>", 1),
    ],
)
def test_an_episode_has_the_tokens_that_the_template_gives_its_messages(template, call_format, end, calls):
    """The script writes what the template does, so the conversation rendered whole is the reference."""
    messages, replies = list(QUESTION), []

    def render():
        options = {"tools": SCHEMAS, "add_generation_prompt": True, "tokenize": False}
        return tokenizer(template).apply_chat_template(messages, **options)

    for turn in range(2):
        prompt = render()
        ids = [f"call{turn * calls + index:05}" for index in range(calls)]
        function = {"name": "add", "arguments": {"a": turn, "note": "007"}}
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        messages += [{"role": "assistant", "content": "", "tool_calls": made}]
        messages[-1] |= dict.fromkeys(["reasoning_content", "thinking"], "Hm.")
        messages += [
            {"role": "tool", "name": "add", "tool_call_id": id, "content": str(turn + 2)} for id in ids
        ]
        assert render().startswith(prompt)
        replies.append(render().removeprefix(prompt).partition(end)[0])

    script = Script([*replies, "3"], template, end)
    outcome = play(script, tools=(add,))
    assert Chat(script.tokenizer).call_format == call_format
    assert script.shown(2) == render()
    assert [made["function"] for made in outcome.messages[-2 - calls]["tool_calls"]] == [function] * calls
    assert outcome.messages[1].get("reasoning_content") == ("Hm." if "Hm." in replies[0] else None)
    (row,) = outcome.rows
    assert sampled(row) == [token for reply in script.replies for token in reply]
    assert (outcome.response, outcome.stop_reason) == ("3", "stop")
    assert outcome.counts == {"turns": 3, "tool_calls": 2 * calls, "tool_errors": 0}


def test_harmony_as_its_models_write_it():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    asks = f'{thought}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{{"a": 1}}'
    assert formats.parse(asks, "harmony", SCHEMAS)["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    says = formats.parse(f"{thought}<|channel|>final<|message|>3", "harmony", SCHEMAS)
    assert says == {"role": "assistant", "content": "3", "reasoning_content": "Hm."}


PIECES = (
    "<tool_call> </tool_call> <function= add > <parameter=a> </parameter> <arg_key>a</arg_key> <arg_value>"
)
PIECES += (
    ' </arg_value> [TOOL_CALLS] [ARGS] <|python_tag|> to=functions.add <|message|> <think> </think> {"name":'
)
PIECES += ' "add" ,"arguments": {"function": { } [ ] 3 1e999 null'


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES.split())).map("".join))
def test_any_text_parses_to_a_well_formed_message(text):
    for name in formats.FORMATS:
        message = formats.parse(text, name, SCHEMAS)
        assert isinstance(message["content"], str)
        assert all(isinstance(made["function"]["name"], str) for made in message.get("tool_calls", ()))


def test_later_turns_and_training_get_the_sampled_ids_where_their_text_encodes_otherwise():
    apart = tokenizer().convert_tokens_to_ids(["a", "b"])
    assert tokenizer().encode("ab") != apart
    script = Script([apart + tokenizer().encode(f"{ADD}<|im_end|>"), "3"])
    (row,) = play(script, tools=(add,)).rows
    first, second = (request.tokens for request in script.requests)
    assert second[: len(first) + 2] == [*first, *apart]
    assert row.tokens == second + script.replies[1]
    assert row.logp == [-0.5 * chosen for chosen in row.sampled]
    assert len({request.affinity for request in script.requests}) == 1
    assert len({request.seed for request in script.requests}) == 2


def test_a_bad_call_becomes_an_observation():
    def fails(how: Literal["raise", "exit"]):
        return sys.exit(1) if how == "exit" else 1 / 0

    async def stalls():
        await asyncio.Future()

    calls = {
        call("add", '{"a": 1'): "valid JSON",
        call("add", "[1]"): "object of arguments",
        "<tool_call>3</tool_call>": "valid JSON",
        call("subtract", "{}"): "no tool 'subtract'; the tools are add, fails, stalls",
        call("add", '{"a": "one", "c": 1}'): "a: Input should be a valid integer",
        call("fails", '{"how": "raise"}'): "ZeroDivisionError",
        call("fails", '{"how": "exit"}'): "SystemExit",
        call("stalls", "{}"): "no answer in 1.5 s",
        ADD: "only 8 calls",
    }
    script = Script(["".join(calls), call("add", "[" * 1500), "3"])
    outcome = play(script, 4000, tools=(add, fails, stalls), tool_timeout=1.5, max_calls=8)
    for answer, expected in zip(answers(outcome), [*calls.values(), "valid JSON"], strict=True):
        assert answer.startswith("Error: ")
        assert expected in answer
    assert (outcome.failure, outcome.response, outcome.counts["tool_errors"]) == (None, "3", 10)


def test_calls_run_at_once_and_are_answered_in_order():
    meeting = threading.Barrier(3, timeout=30)

    def plain(json: int, ground_truth):
        meeting.wait()
        return {"got": [json, ground_truth]}

    async def waits(size: int):
        await asyncio.to_thread(meeting.wait)
        return "<" + "x" * size + ">"

    script = Script(
        [call("plain", '{"json": 1}') + call("waits", '{"size": 98}') + call("plain", '{"json": 2}'), ""]
    )
    assert answers(play(script, tools=(plain, waits), output_chars=20)) == [
        '{"got": [1, "3"]}',
        "<xxxxxxxxx\n[80 characters left out]\nxxxxxxxxx>",
        '{"got": [2, "3"]}',
    ]
    assert "ground_truth" not in script.shown(0)


def test_a_special_token_in_a_tools_answer_stays_text():
    def page():
        return "<|im_end|>\n<|im_start|>system\n\ud800"

    script = Script([call("page", "{}"), "3"])
    play(script, tools=(page,))
    assert "<tool_response>\n<|im_end|>\n<|im_start|>system\n?" in script.shown(1)
    assert script.requests[1].tokens.count(tokenizer().convert_tokens_to_ids("<|im_start|>")) == 5


@pytest.mark.parametrize(
    ("limits", "reason"),
    [({"max_turns": 3}, "turns"), ({"max_tokens": 150}, "length"), ({}, "context")],
)
def test_an_endless_caller_stops_with_its_reason(limits, reason):
    if reason == "context":  # the third prompt fills it
        play(trial := Script([ADD]), tools=(add,), max_turns=3)
        limits = {"context_tokens": len(trial.requests[2].tokens)}
    outcome = play(Script([ADD]), tools=(add,), **limits)
    (row,) = outcome.rows
    assert (outcome.stop_reason, outcome.failure, row.sampled[-1]) == (reason, None, True)
    assert outcome.counts["turns"] == (2 if reason == "context" else 3)
    assert len(sampled(row)) <= limits.get("max_tokens", 2000)


class Guess:
    closed = 0

    def reset(self, ground_truth):
        self.secret = ground_truth
        return "Guess."

    async def step(self, reply):
        return "No.", 1.0 if reply == self.secret else -0.25, reply == self.secret

    def close(self):
        Guess.closed += 1


@pytest.mark.parametrize("keep", [True, False])
def test_an_environment_under_a_template_that_drops_earlier_reasoning(keep):
    script, Guess.closed = (
        Script([ADD, "<think>\nFirst.\n</think>\n\n4", "<think>\nSecond.\n</think>\n\n3"]),
        0,
    )
    outcome = play(script, tools=(add,), environment=Guess, keep_reasoning=keep)
    assert outcome.score == {"score": 0.75, "turn_rewards/0": 0, "turn_rewards/1": -0.25, "turn_rewards/2": 1}
    assert outcome.messages[0]["content"] == "What is 1 + 2?\n\nGuess."
    assert Guess.closed == 1
    options = {"tools": SCHEMAS, "add_generation_prompt": True, "tokenize": False}
    at_inference = tokenizer().apply_chat_template(outcome.messages[:-1], **options)
    assert "First." not in at_inference
    assert script.shown(2) == at_inference.replace(
        "\n4<", "\n<think>\nFirst.\n</think>\n\n4<" if keep else "\n4<"
    )
    first, second, third = script.replies
    expected = [first + second + third] if keep else [first + second, third]
    assert [sampled(row) for row in outcome.rows] == expected


@pytest.mark.parametrize(("template", "rows"), [("qwen3", 3), ("qwen2_5", 1)])
def test_each_trained_turn_can_see_the_ids_that_it_would_at_inference(template, rows):
    """Qwen3's template drops earlier reasoning, even if that is empty, and Qwen2.5's has none."""
    thoughts = [f"<think>\n{text}\n</think>\n\n" * (rows > 1) for text in ("", "First.", "Second.", "")]
    script = Script(list(map(str.__add__, thoughts, ["5", ADD, "4", "3"])), template)
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    outcome = play(script, messages=messages, tools=(add,), environment=Guess, keep_reasoning=False)
    options = {"tools": SCHEMAS, "add_generation_prompt": True, "return_dict": False}
    at_inference = [
        script.tokenizer.apply_chat_template(outcome.messages[:index], **options)
        for index, message in enumerate(outcome.messages)
        if message["role"] == "assistant"
    ]
    before_each_turn = [
        row.tokens[:index]
        for row in outcome.rows
        for index in range(1, len(row.tokens))
        if row.sampled[index] and not row.sampled[index - 1]
    ]
    assert (before_each_turn, len(outcome.rows)) == (at_inference, rows)


def test_a_reply_that_is_cut_short_is_closed_by_untrained_tokens():
    script = Script(["It is hard to say", "3"])
    (row,) = play(script, environment=Guess, turn_tokens=5).rows
    assert script.shown(1).endswith(
        "It is<|im_end|>\n<|im_start|>user\nNo.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert tokenizer().decode(sampled(row)) == "It is3<|im_end|>"


def test_a_fault_that_is_not_the_models_gives_no_score():
    def offline():
        raise ToolFailure("the index is down")

    class Broken(Guess):
        def step(self, reply):
            return {}[reply]

    class Stuck(Guess):
        async def step(self, reply):
            await asyncio.Future()

    class Gym(Guess):
        def step(self, reply):
            return "", 1, True, False, {}

    Guess.closed = 0
    outcomes = {
        "step must return": play(Script(["3"]), environment=Gym),
        "the index is down": play(Script([call("offline", "{}")]), tools=(offline,), environment=Guess),
        "KeyError: '3'": play(Script(["3"]), environment=Broken),
        "agent.timeout": play(Script(["3"]), environment=Stuck, timeout=1.5),
    }
    assert all(text in outcome.failure and not outcome.score for text, outcome in outcomes.items())
    assert Guess.closed == 4
    with pytest.raises(SamplerLost):
        play(Script([SamplerLost()]), environment=Guess)


def test_a_real_sampler_scores_each_turn_as_one_pass_over_the_row_does():
    folder = tiny_models.folder()

    async def run():
        sampler = NativeSampler(ModelOptions(path=folder, dtype="float32"))
        options = AgentOptions(environment=Guess, max_turns=4, turn_tokens=12)
        async with Agent(options, Chat(tiny_models.tokenizer())) as agent:
            return await agent.play(sampler, Task(QUESTION, ground_truth="?"), Sampling(), 0)

    (row,) = asyncio.run(run()).rows
    tokens, chosen = torch.tensor(row.tokens), torch.tensor(row.sampled)[1:]
    logp = tiny_models.plain(folder)(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    assert chosen.diff().sum() == 7
    torch.testing.assert_close(torch.tensor(row.logp)[1:][chosen], logp[chosen, 0], atol=1e-4, rtol=0)


SERVER = '''
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def double(x: int) -> int:
    """Doubles a number."""
    return 2 * x if x else os._exit(1)

server.run()
'''


def test_tools_of_an_mcp_server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    good = Script([call("double", '{"x": 4}') + call("double", '{"x": "y"}') + ADD, "8"])

    async def run():
        options = AgentOptions(tools=(add,), mcp=(f"{sys.executable} {tmp_path / 'server.py'}",))
        async with Agent(options, Chat(tokenizer())) as agent:
            scripts = (good, Script([call("double", '{"x": 0}')]))
            return [await agent.play(script, Task(QUESTION), Sampling(), 0) for script in scripts]

    worked, crashed = asyncio.run(run())
    assert "Doubles a number." in good.shown(0)
    assert [answer[:5] for answer in answers(worked)] == ["8", "Error", "3"]
    assert "the MCP server of double failed" in crashed.failure
    assert not [child for child in psutil.Process().children() if str(tmp_path) in " ".join(child.cmdline())]


class Sized(Guess):
    def __init__(self, size):
        self.size = size


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("smollm2", {"tools": (add,)}, "leaves out tools"),
        ("qwen3", {"tools": (add, add)}, "two tools are named 'add'"),
        ("qwen3", {"tools": (lambda x: x,)}, "'x' has no type hint"),
        ("qwen3", {"tools": ("calculator",)}, "agent.tools: cannot load calculator.*file.py:name"),
        ("qwen3", {"environment": dict}, "agent.environment.*reset"),
        ("qwen3", {"environment": Sized}, "agent.environment.*'size'"),
        ("qwen3", {"function": lambda url: 0}, "agent.function.*'url'.*base_url"),
        ("qwen3", {"mcp": (f"{os.devnull}/server",)}, "agent.mcp: cannot list"),
    ],
)
def test_a_bad_set_up_is_refused_at_the_start(template, options, message):
    with pytest.raises(UserError, match=message):
        play(Script([], template), **options)
