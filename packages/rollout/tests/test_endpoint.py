import asyncio
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
from scripted import QUESTION, Script, call, play, sampled, tokenizer

from treadle.protocol import SamplerLost, Sampling
from treadle.rollout import Agent, AgentOptions, Chat, Task, ToolFailure

TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
]
CALLS = "<think>\nHm.\n</think>\n\n" + call("add", '{"a":1}') + call("add", '{"a":2}')


def asker(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    return lambda messages, **more: client.chat.completions.create(model="any", messages=messages, **more)


def succeeded(outcome):
    assert outcome.failure is None
    return outcome


@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_extend_one_another_make_one_row(stream):
    async def agent(base_url, api_key, messages):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            request = {"model": (await client.models.list()).data[0].id, "tools": TOOLS, "temperature": 0}
            while True:
                if stream:
                    usage = {"stream_options": {"include_usage": True}}
                    async with client.chat.completions.stream(
                        messages=messages, **request, **usage
                    ) as events:
                        answer = await events.get_final_completion()
                else:
                    answer = await client.chat.completions.create(messages=messages, **request)
                (choice,) = answer.choices
                if choice.finish_reason != "tool_calls":
                    return {"score": choice.message.content == "3", "tokens": answer.usage.total_tokens}
                assert choice.message.reasoning_content == "Hm."
                calls = choice.message.tool_calls
                messages.append({"role": "assistant", "tool_calls": [made.model_dump() for made in calls]})
                for made in calls:
                    text = str(json.loads(made.function.arguments)["a"])
                    messages.append({"role": "tool", "tool_call_id": made.id, "content": text})

    script = Script([CALLS, "3"])
    outcome = succeeded(play(script, function=agent))
    (row,) = outcome.rows
    assert outcome.score == {"score": 1, "tokens": len(row.tokens)}
    assert sampled(row) == script.replies[0] + script.replies[1]
    assert f"{CALLS}<|im_end|>\n<|im_start|>user\n<tool_response>\n1\n" in script.shown(1)
    assert [request.sampling.temperature for request in script.requests] == [1, 1]
    assert len(QUESTION) == 1


def test_a_rewritten_history_starts_a_row_and_the_old_one_can_go_on():
    async def agent(base_url, api_key, messages):  # a blocking client in an async function does no harm
        ask, more = asker(base_url, api_key), {"role": "user", "content": [{"type": "text", "text": "More."}]}
        first = ask(messages).choices[0].message
        ask([*messages, {"role": "assistant", "content": "A summary."}, more])
        ask([*messages, first, more])

    script = Script([" one ", "two", "three"])
    outcome = succeeded(play(script, function=agent))
    one, two, three = script.replies
    assert [sampled(row) for row in outcome.rows] == [one + three, two]
    assert [row.turns for row in outcome.rows] == [[0, 2], [1]]
    assert "A summary." in script.shown(1)
    assert (outcome.score, outcome.response) == (None, "three")


def test_limits_stop_strings_and_broken_calls():
    def agent(base_url, api_key, messages):
        ask = asker(base_url, api_key)
        requests = [
            {"max_tokens": 2},
            {"stop": "END"},
            {"tools": TOOLS},
            {"tools": TOOLS, "tool_choice": "none"},
        ]
        seen.extend(ask(messages, **request).choices[0] for request in requests)

    seen, broken, whole = [], call("add", "{"), call("add", "{}")
    succeeded(play(script := Script(["long", "so END", broken, whole]), function=agent))
    assert [choice.message.content for choice in seen] == ["lo", "so ", broken, whole]
    assert [choice.finish_reason for choice in seen] == ["length", "stop", "stop", "stop"]
    assert script.requests[1].sampling.stop == ("END",)


@pytest.mark.parametrize(
    ("limits", "code", "reason"),
    [
        ({"context_tokens": 200}, "context_length_exceeded", "context"),
        ({"max_turns": 2}, "episode_limit_reached", "turns"),
    ],
)
def test_an_agent_that_dies_of_a_limit_scores_zero(limits, code, reason):
    def agent(base_url, api_key, messages):
        ask = asker(base_url, api_key)
        try:
            while True:
                messages += [ask(messages).choices[0].message, {"role": "user", "content": "More." * 10}]
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    codes = []
    outcome = succeeded(play(Script(["no"]), function=agent, **limits))
    assert (codes, outcome.stop_reason, outcome.score) == ([code], reason, {"score": 0})
    assert outcome.rows[0].sampled[-1]


def test_an_agents_own_error_and_the_samplers_are_not_scored():
    def swallows(base_url, api_key, messages):
        with pytest.raises(openai.InternalServerError):
            asker(base_url, api_key)(messages)
        return 0

    assert "ZeroDivisionError" in play(Script([]), function=lambda: 1 / 0).failure
    assert "never replied" in play(Script([]), function=lambda: 1).failure
    with pytest.raises(SamplerLost):
        play(Script([SamplerLost()]), function=swallows)


def test_the_failure_says_why_a_request_was_refused_even_if_the_agent_hides_it():
    def agent(base_url, api_key, messages):
        with pytest.raises(openai.BadRequestError):
            asker(base_url, api_key)(messages, tools=TOOLS)
        return 0

    assert "leaves out tools" in play(Script([], "smollm2"), function=agent).failure


def test_a_tool_failure_after_a_limit_is_not_scored():
    def agent(base_url, api_key, messages):
        ask = asker(base_url, api_key)
        ask(messages)
        with pytest.raises(openai.BadRequestError):
            ask(messages)
        raise ToolFailure("the grader is down")

    assert "the grader is down" in play(Script(["3"]), function=agent, max_turns=1).failure


def test_a_client_that_hangs_up_inside_a_request_ends_nothing():
    def agent(base_url, api_key, messages):
        url, ask = urlsplit(base_url), asker(base_url, api_key)
        head = f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n"
        with socket.create_connection((url.hostname, url.port)) as connection:
            connection.sendall(f"{head}Authorization: Bearer {api_key}\r\n\r\n".encode())
            ask(messages)
        ask(messages)
        return 1

    assert succeeded(play(Script(["3"]), function=agent)).score == {"score": 1}


def test_requests_at_once_keep_to_the_episodes_tokens():
    class Slow(Script):
        async def generate(self, request):
            await asyncio.sleep(0.2)  # for the others to arrive
            return await super().generate(request)

    async def agent(base_url, api_key, messages):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            asks = [client.chat.completions.create(model="any", messages=messages) for _ in range(4)]
            await asyncio.gather(*asks, return_exceptions=True)

    outcome = succeeded(play(Slow(["four"]), max_tokens=12, function=agent))
    assert [len(sampled(row)) for row in outcome.rows] == [5, 5, 2]


def test_another_episodes_key_an_oversized_body_and_bad_requests_are_refused():
    script, episodes, both = Script(["3"]), [], asyncio.Barrier(2)

    def status(base_url, api_key, messages=QUESTION, **more):
        try:
            asker(base_url, api_key)(messages, **more)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    async def agent(base_url, api_key):
        episodes.append((base_url, api_key))
        await both.wait()
        (other,) = (key for url, key in episodes if url != base_url)
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        statuses = [
            status(base_url, other),
            status(base_url, api_key, [{"role": "user", "content": "x" * 5_000_000}]),
            *(status(base_url, api_key, bad) for bad in ([], [image], [{"role": "cat"}], ["hello"])),
            *(status(base_url, api_key, **bad) for bad in ({"n": 2}, {"tools": [1]}, {"max_tokens": -1})),
            status(base_url, api_key),
        ]
        await both.wait()
        return statuses == [401, 413, *[400] * 7, 200]

    async def run():
        async with Agent(AgentOptions(function=agent, timeout=120), Chat(tokenizer())) as player:
            outcomes = await asyncio.gather(
                *(player.play(script, Task(QUESTION), Sampling(), n) for n in (0, 1))
            )
            return outcomes, await asyncio.to_thread(status, *episodes[0])

    outcomes, afterwards = asyncio.run(run())
    assert [succeeded(outcome).score for outcome in outcomes] == [{"score": 1}] * 2
    assert (len(script.requests), afterwards) == (2, 401)
