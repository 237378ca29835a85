"""The rows that chats become, under real chat templates."""

import importlib.util
import json
import re
import shutil
import tempfile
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
def under(app, tmp_path):
    """Gives a template's tokenizer, which has a token for each byte and for two line ends, and its rows."""

    def under(name, end, *overrides, stops=()):
        template = (TEMPLATES / f"{name}.jinja").read_text()
        alphabet = ["<0>", "<1>", "<2>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
        core = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, [("Ċ", "Ċ")]))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        marks = sorted({*re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)} - {end})
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token="<s>",
            eos_token=end,
            extra_special_tokens=marks,
            chat_template=template,
        )
        tokenizer.add_tokens(["<think>", "</think>"])
        model = Path(tempfile.mkdtemp(dir=tmp_path))
        shutil.copy(Path(tiny_models.folder(), "config.json"), model)
        ends = [tokenizer.convert_tokens_to_ids(token) for token in (end, *stops)]
        transformers.GenerationConfig(eos_token_id=ends).save_pretrained(model)
        config = load_config(
            app("sft").Config, None, [f"model.path={model}", "data.train=x.jsonl", *overrides]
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


def written(tokenizer, conversations, messages, tools=()):
    """The text of each of the assistant's turns, which all follow the prompt of inference."""
    trained = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    found = list(turns(conversations.lines("here", messages, trained, tools=tools)))
    for index, (before, _) in zip(trained, found, strict=True):
        options = {"tools": tools or None, "add_generation_prompt": True, "return_dict": False}
        assert before == tokenizer.apply_chat_template(messages[:index], **options)
    return [tokenizer.decode(tokens) for _, tokens in found]


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2"])
def test_a_long_chat_is_not_tokenised_again_for_each_turn(under, monkeypatch, template):
    tokenizer, conversations = under(template, "<|im_end|>")
    replies = [f"Reply {turn}, with <|im_start|> in it." + "\n\nMore." * 9 for turn in range(50)]
    pairs = ([("user", " Go on.\n"), ("assistant", reply)] for reply in replies)
    messages = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    sizes, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **rest: sizes.append(len(text)) or encode(text, **rest)
    )
    assert written(tokenizer, conversations, messages) == [reply + "<|im_end|>" for reply in replies]
    assert sum(sizes) < 3 * len(tokenizer.apply_chat_template(messages, tokenize=False))


def test_gpt_oss_reasons_before_a_call_and_before_the_answer_that_follows_it(under):
    _, call, answer = written(*under("gptoss", "<|return|>", stops=["<|call|>"]), chat(True), TOOLS)
    analysis = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    assert call.startswith(analysis.format("I need the tool.") + " to=functions.double")
    assert call.endswith("<|call|>")
    assert answer == analysis.format("Now I know.") + "<|channel|>final<|message|>It is 42.<|return|>"


def test_a_second_call_that_the_template_drops_is_an_error(under):
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [CALL, CALL]}]
    with pytest.raises(UserError, match="leaves out tool calls"):
        written(*under("gptoss", "<|return|>"), messages)


def test_glm_closes_its_thought_and_ends_a_turn_by_naming_who_speaks_next(under):
    glm = under("glm4_7", "<|endoftext|>", stops=["<|user|>", "<|observation|>"])
    greeting, call, _ = written(*glm, chat(False), TOOLS)
    assert greeting == "</think>Good day.<|user|>"
    assert re.fullmatch(r"</think><tool_call>double.*</tool_call><\|observation\|>", call)


def test_gemma_calls_a_tool_after_the_empty_thought_of_its_prompt(under):
    _, call, _ = written(*under("gemma4_v10", "<turn|>", stops=["<|tool_response>"]), chat(False), TOOLS)
    assert call == "<|tool_call>call:double{a:21}<tool_call|><|tool_response>"


def test_the_next_turn_s_header_is_not_trained_if_the_template_always_writes_it(under):
    assert written(*under("llama3_1_v2", "<|eot_id|>"), chat(False)[:3]) == ["Good day.<|eot_id|>"]


REASONED = [
    {"content": "<think>\nHmm.\n</think>\n\nYes."},
    *({"content": "Yes.", key: "Hmm."} for key in ("reasoning_content", "reasoning", "thinking")),
]


@pytest.mark.parametrize("reply", REASONED)
@pytest.mark.parametrize(
    ("template", "end", "expected"),
    [
        ("smollm3", "<|im_end|>", "<think>\nHmm.\n</think>\n\nYes."),  # it reads no field
        ("qwen3_8", "<|im_end|>", "Hmm.\n</think>\n\nYes."),  # and these read no tags
        ("mistral_medium_3_5", "</s>", "[THINK]Hmm.[/THINK]Yes."),
    ],
)
def test_reasoning_in_any_form_is_trained_in_the_template_s_own(under, template, end, expected, reply):
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", **reply}]
    assert written(*under(template, end), messages) == [expected + end]


@pytest.mark.parametrize("reply", REASONED[:2])
def test_reasoning_after_a_prompt_that_rules_it_out_is_an_error(under, reply):
    _, conversations = under("qwen3", "<|im_end|>", "data.chat_template_kwargs.enable_thinking=false")
    with pytest.raises(UserError, match="Switch thinking on"):
        conversations.lines("here", [{"role": "user", "content": "?"}, {"role": "assistant", **reply}], [1])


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
