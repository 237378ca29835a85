"""Reads reasoning and tool calls out of a reply, with transformers' response parser."""

import functools
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]  # as chat templates take it: a call's arguments are a dict, if they could be read

_JSON = {"content": "json", "content_args": {"allow_non_json": True}, "repeats": True}
_NAMED = {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_PIECES = {"repeats": True, "content_args": {"strip": False}}
_TEXT = {"content": _PIECES, "reasoning": {"open": "<think>", "close": "</think>", **_PIECES}}


def _tagged(name: str, argument: str) -> dict[str, Any]:
    tags = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _TEXT | {
        "calls": {"open_pattern": rf"<tool_call>\s*{name}", "close": "</tool_call>", **tags, **_NAMED}
    }


# Each opens a call on its marker alone, so that a broken one is still seen as a call.
FORMATS: dict[str, dict[str, Any]] = {
    "hermes": _TEXT | {"calls": {"open": "<tool_call>", "close": "</tool_call>", **_JSON}},
    "qwen3_coder": _tagged(
        r"(?:<function=)?(?P<name>[^<>\s]*)", r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    ),
    "glm": _tagged(
        r"(?P<name>[^<\s]*)", r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    ),
    "llama": _TEXT | {"calls": {"open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type)")', **_JSON}},
    "mistral": {
        "content": _PIECES,
        "reasoning": {"open": "[THINK]", "close": "[/THINK]", **_PIECES},
        "lists": {"open": "[TOOL_CALLS]", **_JSON},
        "calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **_JSON,
            **_NAMED,
        },
    },
    "harmony": {
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>",
            "close": "<|end|>",
            **_PIECES,
        },
        "reasoning": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_PIECES},
        "calls": {
            "open_pattern": r"to=(?:functions\.)?(?P<name>[\w.-]+).{0,80}?<\|message\|>",
            **_JSON,
            **_NAMED,
        },
    },
}
# They end a part of a call, and not the turn, even where a tokenizer has them as special tokens.
INNER_MARKS = ("</arg_value>", "</parameter>", "</function>", "</tool_call>")


def parse(text: str, call_format: str | None, tools: Sequence[Message]) -> Message:
    """The assistant's message. Without `tools`, whatever looks like a call stays text."""
    from transformers.utils.chat_parsing import parse_response

    try:
        fields = parse_response(text, _template(call_format, bool(tools)), prefix="", tools=list(tools))
    except (ValueError, OverflowError, RecursionError):  # JSON that is too deep, or a number too long
        fields = {"calls": [text]}
    content, reasoning = ("".join(fields.get(name, ())) for name in ("content", "reasoning"))
    listed = [
        call for found in fields.get("lists", ()) for call in (found if isinstance(found, list) else [found])
    ]
    calls = [_checked(call) for call in (*listed, *fields.get("calls", ()))]
    message: Message = {"role": "assistant", "content": content.strip() if calls or reasoning else content}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    return message | ({"tool_calls": calls} if calls else {})


def is_readable(call: Message) -> bool:
    return isinstance(call["function"]["arguments"], dict)


@functools.cache
def _template(call_format: str | None, with_calls: bool) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields = FORMATS[call_format] if call_format else _TEXT
    kept = {name: field for name, field in fields.items() if with_calls or name in _TEXT}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": kept})


def _checked(found: Any) -> Message:
    """The parser lets any JSON through. A call of the wrong shape gets its text as its arguments."""
    call = found.get("function", found) if isinstance(found, dict) else found
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        call = {"name": "", "arguments": str(call)}
    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else str(arguments)}
    return {"id": call.get("id"), "type": "function", "function": function}
