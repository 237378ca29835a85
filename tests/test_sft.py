"""`treadle sft`, beside TRL and plain transformers."""

import json
import random
from pathlib import Path

import datasets
import pytest
import tiny_models
import tiny_vision
import torch
import transformers
import trl

from treadle.engines import ModelOptions, models
from treadle.protocol import UserError

TOOL_TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }}#{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}{% for name, value in "
    "call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def repeats(count, seed=0):
    """The answer is the prompt's first letter, several times."""
    generator = random.Random(seed)
    words = ["".join(generator.choices("cdefg", k=generator.randint(1, 12))) for _ in range(count)]
    return [{"prompt": word, "completion": word[0] * (1 + len(word) % 5)} for word in words]


def as_trl_has_them(rows, form):
    if form == "text":
        return rows
    if form == "conversational":
        return [
            {"prompt": [say("user", r["prompt"])], "completion": [say("assistant", r["completion"])]}
            for r in rows
        ]
    turns = [[say("user", row["prompt"]), say("assistant", row["completion"])] for row in rows]
    return [
        {"messages": [say("system", "hi"), *turn, *turns[at - 1] * (at % 3)]} for at, turn in enumerate(turns)
    ]


@pytest.mark.parametrize("form", ["text", "conversational", "messages"])
def test_losses_and_gradients_equal_trl_s(fit, form):
    rows = as_trl_has_them(repeats(7), form)
    options = ["run.steps=3", "run.prompts_per_step=7", "actor.lr=1e-2", "actor.micro_batch_tokens=40"]
    _, *ours = fit("sft", rows, *options, f"data.raw_text={form == 'text'}")

    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = (  # TRL needs the assistant's turns marked
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<end>{% endgeneration %}"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    settings = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "max_steps": 3, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 7, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    config = trl.SFTConfig("trl", assistant_only_loss=form == "messages", report_to="none", **settings)
    model, data = tiny_models.plain(tiny_models.folder()), datasets.Dataset.from_list(rows)
    peer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    peer.train()
    for step, theirs in zip(ours, peer.state.log_history[:3], strict=True):
        assert step["actor/loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert step["actor/grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("options", [[], ["model.lora_rank=8", "model.lora_export=merged"]])
def test_it_lowers_the_held_out_loss_and_resumes_exactly(fit, options):
    rows, val = repeats(100), repeats(20, seed=1)
    options = [*options, "actor.lr=1e-2", "run.prompts_per_step=16", "data.epochs=3", "run.eval_every=5"]
    whole = fit("sft", rows, *options, "run.dir=whole", val=val)
    assert [line["step"] for line in whole] == list(range(20))  # the last has what is left, 12 examples
    assert whole[-1]["val-core/val/loss"] < 0.75 * whole[0]["val-core/val/loss"]

    for steps in (3, 8, 100):
        resumed = fit("sft", rows, *options, f"run.steps={steps}", val=val)
    assert [line.get("actor/loss") for line in resumed] == [line.get("actor/loss") for line in whole]
    assert (
        Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()
    )


def test_the_held_out_loss_is_the_mean_over_each_source_s_tokens_and_chooses_the_best(fit):
    val = [row | {"data_source": "ab"[at % 2]} for at, row in enumerate(repeats(300))]
    first, *steps = fit(
        "sft", repeats(4), "run.steps=4", "actor.lr=0.3", "run.eval_every=1", "run.keep_best=true", val=val
    )
    model, tokenizer, losses = tiny_models.plain(tiny_models.folder()), tiny_models.tokenizer(), []
    for row in val[::2]:
        tokens = torch.tensor(tokenizer.encode(f"u:{row['prompt']}<end>a:{row['completion']}<end>"))
        each = torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        losses += each[-len(row["completion"]) - 1 :].tolist()
    assert first["val-core/a/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    best = min(steps, key=lambda step: step["val-core/a/loss"] + step["val-core/b/loss"])
    assert (
        json.loads(Path("run/checkpoints/step_000004/state.json").read_text())["best"]["step"] == best["step"]
    )


def test_tool_calls_train_alike_from_openai_s_logs_and_from_parquet(fit):
    def row(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [say("user", "go"), say("assistant", None, tool_calls=[call]), say("tool", "7")]
        tools = [{"type": "function", "function": {"name": name}}]
        return {
            "messages": [
                *messages,
                say("assistant", "seven"),
                say("user", "so"),
                say("assistant", "no", weight=0),
            ],
            "tools": tools,
        }

    calls = [("add", {"x": 1}), ("cut", {"y": 2})]
    options = [f"data.chat_template={TOOL_TEMPLATE}"]
    _, plain = fit("sft", [row(*call) for call in calls], *options)
    assert plain["perf/trained_tokens"] == 2 * (len("add x=1") + 1 + len("seven") + 1)
    _, logged = fit(
        "sft", [row(name, json.dumps(given)) for name, given in calls], *options, "run.dir=logged"
    )
    datasets.Dataset.from_list([row(*call) for call in calls]).to_parquet("rows.parquet")
    _, table = fit("sft", [row(*calls[0])], *options, "data.train=rows.parquet", "run.dir=table")
    assert plain["actor/loss"] == logged["actor/loss"] == table["actor/loss"]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_a_chat_with_images_has_the_loss_that_transformers_gives(fit, family):
    path, pictures = tiny_vision.folder(family), [tiny_vision.picture(16, 24), tiny_vision.picture(24, 8)]
    for number, picture in enumerate(pictures):
        picture.save(f"{number}.png")
    messages = [
        say("user", "<image>what"),
        say("assistant", "cat"),
        say("user", "and<image>"),
        say("assistant", "dog"),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    template = tokenizer.chat_template.removesuffix("a:") + "{% if add_generation_prompt %}a:{% endif %}"
    rows = [{"messages": messages, "images": ["0.png", "1.png"]}, {"prompt": "so", "answer": "no"}]
    _, step = fit("sft", rows, f"model.path={path}", f"data.chat_template={template}")

    def loss(text, shown, answers):
        """Each answer has a token for each letter, and one that ends it."""
        for picture in shown:
            tokens = models.ImageProcessor(ModelOptions(path=path))(picture).tokens
            edges = ([tiny_vision.START], [tiny_vision.END]) if family == "qwen3_vl" else ([], [])
            text = text.replace("@", tokenizer.decode([*edges[0], *tokens, *edges[1]]), 1)
        tokens = torch.tensor(tokenizer.encode(text))
        logits = tiny_vision.plain_logits(tiny_vision.plain(path), tokens, shown)
        each = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none")
        starts = {word: len(tokenizer.encode(text[: text.index(word)])) - 1 for word in answers}
        return sum(each[start : start + len(word) + 1].sum().item() for word, start in starts.items())

    total = loss("u:@what<end>a:cat<end>u:and@<end>a:dog<end>", pictures, ["cat", "dog"])
    assert step["actor/loss"] == pytest.approx(
        (total + loss("u:so<end>a:no<end>", [], ["no"])) / 11, rel=1e-4
    )


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"messages": [say("system", "x"), say("user", "y")]},
            [],
            "no assistant turn to train on. The roles are system, user",
        ),
        (
            {"messages": [{"from": "gpt", "value": "y"}]},
            [],
            "'messages' must be text, or messages with a role",
        ),
        ({"messages": [say("assistant", "y")]}, [], "before the assistant's first turn"),
        ({"messages": "[{"}, [], "'messages' is text, and not valid JSON"),
        ({"prompt": "x"}, [], "no value for 'answer'; the row has prompt"),
        ({"text": "x"}, [], "set data.prompt_key or data.messages_key"),
        ({"prompt": "x", "answer": " "}, [], "'answer' is empty"),
        ({"prompt": "x", "answer": "y" * 300}, [], "307 tokens, over the model's context"),
        ({"prompt": "x", "answer": "y" * 30}, ["data.max_tokens=30"], "over data.max_tokens"),
        ({"prompt": "x" * 30, "answer": 1}, ["data.max_prompt_tokens=30"], "over data.max_prompt_tokens"),
        (
            {"prompt": "x", "answer": "y", "tools": [{"name": "add"}]},
            [],
            "the chat template leaves out tools",
        ),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(fit, row, options, message):
    with pytest.raises(UserError, match=f"train.jsonl, row 3: .*{message}"):
        fit("sft", [*repeats(2), row], *options)
    assert not Path("run").exists()


def test_overlong_examples_can_be_dropped(fit):
    first, _ = fit("sft", [*repeats(2), {"prompt": "x", "answer": "y" * 300}], "data.overlong=drop")
    assert first["data/train/overlong_dropped"] == 1


def test_it_replaces_no_output_of_another_s(fit):
    Path("mine/model").mkdir(parents=True)
    with pytest.raises(UserError, match="is not a run's folder"):
        fit("sft", repeats(2), "run.dir=mine")
    pairs = [row | {"chosen": "x", "rejected": "y"} for row in repeats(2)]
    fit("sft", pairs)
    for name in ("dpo", "reward_model"):
        with pytest.raises(UserError, match="is of `treadle sft`"):
            fit(name, pairs)


@pytest.mark.parametrize(
    "key", ["rollout.n=2", "run.samples_per_step=1", "cluster.samplers=1", "cluster.reference_workers=1"]
)
def test_a_key_that_would_do_nothing_is_refused(fit, key):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        fit("sft", repeats(2), key, "cluster.kind=ray")
