"""The rows that chats become, under real chat templates."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from treadle.protocol import UserError
from treadle.trainer import load_config
from treadle.trainer.data import Conversations

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "2a", "parameters": PARAMETERS}}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "double", "arguments": {"a": 21}}}


def chat(thinks):
    """A system message, two turns with reasoning, and a tool call."""
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello?"},
        {"role": "assistant", "content": "Good day.", "reasoning_content": "They greet me."},
        {"role": "user", "content": "Twice 21?"},
        {"role": "assistant", "content": "", "reasoning_content": "I need the tool.", "tool_calls": [CALL]},
        {"role": "tool", "name": "double", "tool_call_id": "123456789", "content": "Result: 42"},
        {"role": "assistant", "content": "It is 42.", "reasoning_content": "Now I know."},
    ]
    return [{key: m[key] for key in m if thinks or key != "reasoning_content"} for m in messages]


@pytest.fixture
def under(app):
    """Gives a template's tokenizer, which has a token for each byte and for two line ends, and its rows."""

    def under(name, end):
        template = (TEMPLATES / f"{name}.jinja").read_text()
        alphabet = ["<0>", "<1>", "<2>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
        core = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, [("Ċ", "Ċ")]))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        marks = sorted({*re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]", template)} - {end})
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token="<s>",
            eos_token=end,
            extra_special_tokens=marks,
            chat_template=template,
        )
        config = load_config(
            app("sft").Config, None, [f"model.path={tiny_models.folder()}", "data.train=x.jsonl"]
        )
        return tokenizer, Conversations(config, tokenizer)

    return under


def turns(lines):
    """The tokens before each run of trained ones, and that run."""
    for line in lines:
        edges = np.flatnonzero(np.diff(line.trained, prepend=False, append=False)).reshape(-1, 2)
        yield from ((line.tokens[:start].tolist(), line.tokens[start:end].tolist()) for start, end in edges)


@pytest.mark.parametrize(
    ("template", "end", "thinks", "rows"),
    [
        ("qwen3", "<|im_end|>", True, 2),  # it drops the reasoning before the last question
        ("qwen3_5_think", "<|im_end|>", True, 2),  # and this one's prompt opens the thought
        ("qwen2_5", "<|im_end|>", False, 1),
        ("llama3_1", "<|eot_id|>", False, 1),
        ("mistral_nemo", "</s>", False, 3),  # it moves the system message to the last question
    ],
)
def test_each_trained_turn_sees_the_ids_that_it_would_at_inference(under, template, end, thinks, rows):
    tokenizer, conversations = under(template, end)
    messages = chat(thinks)
    lines = conversations.lines("here", messages, [2, 4, 6], tools=TOOLS)
    assert len(lines) == rows
    for index, (before, trained) in zip([2, 4, 6], turns(lines), strict=True):
        options = {"tools": TOOLS, "add_generation_prompt": True, "return_dict": False}
        assert before == tokenizer.apply_chat_template(messages[:index], **options)
        text, message = tokenizer.decode(trained), messages[index]
        assert message["content"] in text
        assert message.get("reasoning_content", "") in text
        assert ("double" in text and "21" in text) == (index == 4)
        assert text.endswith(end)
        assert text.count(end) == 1
        assert not any(other in text for other in ("Hello?", "Twice", "Result", "Be brief"))


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>\nHmm.\n</think>\n\nYes."},
        {"content": "Hmm.\n</think>\n\nYes."},
        {"content": "Yes.", "reasoning_content": "Hmm."},
    ],
)
def test_reasoning_is_trained_under_a_template_that_opens_it_and_never_shows_it(under, reply):
    tokenizer, conversations = under("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>")
    lines = conversations.lines(
        "here", [{"role": "user", "content": "?"}, {"role": "assistant", **reply}], [1]
    )
    ((before, trained),) = turns(lines)
    assert tokenizer.decode(before).endswith("<think>\n")
    assert tokenizer.decode(trained) == f"Hmm.\n</think>\n\nYes.{tokenizer.eos_token}"


def test_a_reply_whose_first_token_would_merge_with_the_prompt_leaves_the_prompt_as_it_is(under):
    tokenizer, conversations = under("qwen2_5", "<|im_end|>")
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\nYes<|im_end|>"}]
    ((before, trained),) = turns(conversations.lines("here", messages, [1]))
    assert before == tokenizer.apply_chat_template(
        messages[:1], add_generation_prompt=True, return_dict=False
    )
    assert tokenizer.decode(trained) == "\nYes<|im_end|>"


@pytest.mark.parametrize(
    ("thinks", "tools", "what"),
    [(True, (), "the assistant's reasoning"), (False, (), "tool calls"), (False, TOOLS, "tools")],
)
def test_what_a_template_would_lose_is_an_error(under, thinks, tools, what):
    _, conversations = under("smollm2", "<|im_end|>")
    with pytest.raises(UserError, match=f"here: the chat template leaves out {what}"):
        conversations.lines("here", chat(thinks), [2, 4, 6], tools=tools)


def test_a_base_model_learns_to_stop_where_the_template_ends_a_turn(under, tmp_path):
    tokenizer, conversations = under("qwen2_5", "<|endoftext|>")
    ((_, trained),) = turns(conversations.lines("here", chat(False), [2]))
    assert tokenizer.decode(trained) == "Good day.<|im_end|>"
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1}')
    conversations.declare_end(tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": [1, trained[-1]]}
