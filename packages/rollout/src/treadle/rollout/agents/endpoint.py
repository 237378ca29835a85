"""An OpenAI-compatible API on loopback, with a base URL and a key for each episode."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from aiohttp import web

from treadle.rollout.agents import formats
from treadle.rollout.agents.formats import Message
from treadle.rollout.agents.session import Conversation, LimitReached, Session

MAX_BODY = 4 * 2**20  # bytes


class Access:
    """One episode's part of the API."""

    def __init__(self, session: Session, base_url: str) -> None:
        self.base_url = base_url
        self.api_key = f"sk-{secrets.token_hex(16)}"
        self.requests: set[Any] = set()  # the tasks that are answering
        self.session = session
        self._idle: list[tuple[list[Any], Conversation]] = []  # with what the agent knows of each

    async def complete(self, body: Any) -> dict[str, Any]:
        """Continues the longest conversation that the request extends, or else starts one."""
        messages, tools, max_tokens, stop = _read_request(body)
        if tools:
            self.session.chat.check_tools()
        keys = [_key(message) for message in messages]
        extended = [
            (known, conversation)
            for known, conversation in self._idle
            if len(known) < len(keys) and keys[: len(known)] == known and conversation.tools == tools
        ]
        known, conversation = max(extended, key=lambda pair: len(pair[0]), default=([], Conversation(tools)))
        self._idle = [pair for pair in self._idle if pair[1] is not conversation]
        try:
            reply = await self.session.reply(
                conversation, messages[len(known) :], max_tokens=max_tokens, stop=stop
            )
            written = self.session.reply_tokens
            if body.get("tool_choice") == "none" or not all(
                map(formats.is_readable, reply.get("tool_calls", ()))
            ):
                # The API has no way to say that a call is broken, so the agent gets its text.
                before = conversation.row.tokens[: -len(written)]
                reply = conversation.messages[-1] = self.session.chat.read(before, written, (), stop)
            known = [*keys, _key(reply)]
        finally:
            if known:
                self._idle.append((known, conversation))
        return _response(body, reply, conversation, len(written))


class Endpoint:
    """Use it in `async with`."""

    def __init__(self) -> None:
        self._open: dict[str, Access] = {}

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=MAX_BODY)
        app.router.add_route("*", "/{episode}/v1/{route:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @contextlib.asynccontextmanager
    async def serving(self, session: Session) -> AsyncIterator[Access]:
        """The URL and the key work until the block ends."""
        name = secrets.token_hex(8)
        access = Access(session, f"http://127.0.0.1:{self._runner.addresses[0][1]}/{name}/v1")
        self._open[name] = access
        try:
            yield access
        finally:
            del self._open[name]
            for task in access.requests:
                task.cancel()

    async def _handle(self, request: web.Request) -> web.Response:
        access = self._open.get(request.match_info["episode"])
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not access or not secrets.compare_digest(given, f"Bearer {access.api_key}".encode()):
            return _error(401, "invalid_api_key", "This is not the key of a running episode at this URL.")
        route = request.method, request.match_info["route"]
        if route == ("GET", "models"):
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "treadle"}
            return web.json_response({"object": "list", "data": [model]})
        if route != ("POST", "chat/completions"):
            return _error(404, "unknown_url", "Only chat/completions and models are served.")
        access.requests.add(task := asyncio.current_task())
        try:
            body = json.loads(await request.read())
            answer = await access.complete(body)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "request_too_large", f"A request may have {MAX_BODY:,} bytes.")
        except LimitReached as limit:
            full = access.session.stop_reason == "context"
            return _error(400, "context_length_exceeded" if full else "episode_limit_reached", str(limit))
        except Exception as error:
            clients_fault = isinstance(error, ValueError | RecursionError | ConnectionError)
            if clients_fault and error is not access.session.error:
                access.session.bad_request = str(error)
                return _error(400, "invalid_request", str(error))
            access.session.error = error
            return _error(500, "server_error", repr(error))
        finally:
            access.requests.discard(task)
        return _as_stream(answer, body) if body.get("stream") else web.json_response(answer)


def _read_request(body: Any) -> tuple[list[Message], list[Message], int | None, list[str]]:
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
        raise ValueError("messages must be a list of one or more messages.")
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1. Make several requests instead.")
    tools, stop = body.get("tools") or [], body.get("stop") or []
    if not isinstance(tools, list) or not all(_is_function(tool) for tool in tools):
        raise ValueError("tools must be a list of functions, each with a name.")
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise ValueError("stop must be a string, or a list of them.")
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError("max_tokens must be a positive integer.")
    return [_read_message(message) for message in body["messages"]], tools, max_tokens, stop


def _is_function(entry: Any) -> bool:
    match entry:
        case {"function": {"name": str()}}:
            return True
    return False


def _read_message(given: Any) -> Message:
    """From the API's form to that of chat templates."""
    if not isinstance(given, dict) or given.get("role") not in (
        "system",
        "developer",
        "user",
        "assistant",
        "tool",
    ):
        raise ValueError(f"A message needs a known role: {given!r:.80}")
    content, calls = given.get("content") or "", given.get("tool_calls") or []
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not isinstance(calls, list) or not all(map(_is_function, calls)):
        raise ValueError(f"A message may hold only text and function calls: {given!r:.80}")
    message = {"role": given["role"].replace("developer", "system"), "content": content}
    message |= {
        name: given[name] for name in ("name", "tool_call_id", "reasoning_content") if given.get(name)
    }
    for call in calls:
        arguments = call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function = {"name": call["function"]["name"], "arguments": arguments}
        message.setdefault("tool_calls", []).append(
            {"id": call.get("id"), "type": "function", "function": function}
        )
    return message


def _key(message: Message) -> Any:
    """Clients drop reasoning and white space when they send a reply back, which rewrites nothing."""
    return (
        message["role"],
        message["content"].strip(),
        [call["function"] for call in message.get("tool_calls", ())],
    )


def _response(body: Message, reply: Message, conversation: Conversation, written: int) -> dict[str, Any]:
    message, finish = dict(reply), "stop" if conversation.row.stop_reason == "stop" else "length"
    if calls := reply.get("tool_calls"):
        message["content"], finish = reply["content"] or None, "tool_calls"
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in calls
        ]
    total = len(conversation.row.tokens)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(body.get("model", "policy")),
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": total - written, "completion_tokens": written, "total_tokens": total},
    }


def _as_stream(answer: dict[str, Any], body: Message) -> web.Response:
    """The whole reply is one chunk, since a sampler gives nothing before it ends."""
    (choice,), usage = answer.pop("choices"), answer.pop("usage")
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    match body:
        case {"stream_options": {"include_usage": True}}:
            chunks.append({"choices": [], "usage": usage})
    events = [
        *(json.dumps(answer | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks),
        "[DONE]",
    ]
    return web.Response(
        text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream"
    )


def _error(status: int, code: str, message: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": code}
    return web.json_response({"error": error}, status=status, headers={"x-should-retry": "false"})
