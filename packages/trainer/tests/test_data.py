import copy
import dataclasses
import functools
import hashlib
import http.server
import json
import pickle
import random
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny_models
import tokenizers
import transformers

from treadle.protocol import UserError
from treadle.trainer import ChatOptions, Config, ExampleConfig, PairOptions, load_config
from treadle.trainer.config import as_yaml
from treadle.trainer.data import PromptOrder, files, lengths, read_examples, read_inputs

ROWS = [{"prompt": "1+1=", "answer": "007"}, {"prompt": "a, b\nc", "answer": "NA"}]
JSONL = "\n".join(map(json.dumps, ROWS)) + "\n"


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides, name="d.jsonl", needs_answer=True, say=print, tokenizer=None, **data):
        if isinstance(content, list):
            content = as_lines(content)
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        base = [
            f"model.path={tiny_models.folder()}",
            f"data.train={tmp_path / name}",
            "reward.function=gsm8k",
        ]
        base += ["rollout.backend=native", "rollout.max_tokens=16", "data.shuffle=false"]
        config = load_config(Config, None, [*base, *overrides])
        config = read.config = dataclasses.replace(config, data=dataclasses.replace(config.data, **data))
        return read_inputs(config, (), say, needs_answer=needs_answer, tokenizer=tokenizer)

    return read


def texts(inputs):
    prompts = [inputs.train[draw] for draw in range(len(inputs.train))]
    return [(inputs.tokenizer.decode(prompt.tokens.tolist()), prompt.ground_truth) for prompt in prompts]


EXPECTED = [("u:1+1=<end>a:", "007"), ("u:a, b\nc<end>a:", "NA")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", JSONL),
        ("d.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("d.json", JSONL),
        ("d.json", json.dumps(ROWS, indent=2)),
        ("d.csv", 'prompt,answer\n1+1=,007\n"a, b\nc",NA\n'),
        ("d.csv", '\ufeffprompt; answer\r\n1+1=;007\r\n;\r\n"a, b\r\nc";NA\r\n'),
        ("d.csv", 'prompt, answer\n1+1=, 007\n"a, b\nc", "NA"\n'),
        ("d.csv", '\ufeffsep=;\r\nprompt;answer\r\n1+1=;007\r\n"a, b\nc";NA'),
        ("d.tsv", 'prompt\tanswer\n1+1=\t007\n"a, b\nc"\tNA'),
    ],
)
def test_files_as_people_save_them_read_the_same(read, name, content):
    assert texts(read(content, name=name)) == EXPECTED


def test_verl_s_schema_in_parquet(read, tmp_path):
    row = {
        "data_source": "org/set",
        "prompt": [{"role": "system", "content": "x"}, {"role": "user", "content": "y", "name": "z"}],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "answer": "not this",
        "extra_info": {"index": 3},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "d.parquet")
    inputs = read(None, name="d.parquet")
    assert texts(inputs) == [("s:x<end>u:y<end>a:", "4")]
    assert (inputs.train[0].data_source, inputs.train[0].extra_info) == ("org/set", {"index": 3})


def test_a_data_set_gives_the_split_that_its_key_implies(read, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for split, rows in (("train", ROWS), ("test", ROWS[1:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"set/{split}.parquet")
    inputs = read(None, f"data.val={tmp_path / 'set'}", name="set")
    assert texts(inputs) == EXPECTED
    assert [prompt.ground_truth for prompt in inputs.val] == ["NA"]


def test_keys_templates_and_their_variables(read, tmp_path):
    rows = [{"q": "hi", "gold": {"value": 0}}]
    keys = ("data.prompt_key=q", "data.answer_key=gold.value")
    assert texts(read(rows, *keys, "data.raw_text=true")) == [("hi", 0)]
    assert texts(read(rows, *keys, "data.chat_template_kwargs.enable_thinking=false")) == [
        ("u:hi<end>a:#", 0)
    ]
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}={{ x }}")
    template = (f"data.chat_template={tmp_path / 't.jinja'}", "data.chat_template_kwargs.x=5")
    assert texts(read(rows, *keys, *template)) == [("hi=5", 0)]
    with pytest.raises(UserError, match=r"data\.chat_template_kwargs\.enable_think"):
        read(rows, *keys, "data.chat_template_kwargs.enable_think=false")


def test_the_text_parts_of_a_message_are_joined(read):
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    assert texts(read([{"prompt": [{"role": "user", "content": parts}], "answer": 1}])) == [
        ("u:xy<end>a:", 1)
    ]


def test_a_reward_that_takes_no_answer_needs_none(read):
    assert texts(read([{"prompt": "x"}], needs_answer=False)) == [("u:x<end>a:", None)]


def test_overlong_prompts_are_dropped_with_a_count(read):
    said, rows = [], [*ROWS, {"prompt": "x" * 50, "answer": 1}]
    inputs = read(rows, "data.max_prompt_tokens=11", "data.overlong=drop", say=said.append)
    assert texts(inputs) == EXPECTED
    assert said == ["data.train: dropped 1 overlong prompts of 3."]
    assert inputs.dropped == {"data/train/overlong_dropped": 1}


def test_each_epoch_has_every_prompt_once_in_an_order_of_its_own(read):
    rows = [{"prompt": str(i), "answer": i} for i in range(20)]

    def draws(seed):
        order = read(rows, "data.shuffle=true", f"run.seed={seed}").train
        return [order[draw].ground_truth for draw in range(40)]

    order = draws(0)
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert order == draws(0) != draws(1)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"prompt": "x", "ans', "not valid JSON"),
        ("[1]", "a row is an object"),
        (
            '{"question": "x", "answer": 1}',
            "no value for 'prompt'; the row has question, answer.*data.prompt_key",
        ),
        ('{"prompt": "x"}', "no value for 'answer'.*data.answer_key"),
        ('{"prompt": "x", "answer": NaN}', "no value for 'answer'"),
        (
            '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}',
            "a message has a part that is not text",
        ),
        ('{"prompt": " ", "answer": 1}', "'prompt' is empty"),
        ('{"prompt": 5, "answer": 1}', "'prompt' must be text, or messages"),
        ('{"prompt": [{"from": "human", "value": "x"}], "answer": 1}', "'prompt' must be text, or messages"),
        ('{"prompt": "\\ud83d", "answer": 1}', "the text holds half"),
        ('{"prompt": "x", "answer": 1, "images": ["a.png"]}', "the row has images"),
        (json.dumps({"prompt": "x" * 236, "answer": 1}), "the prompt has 241 tokens, over the 240"),
    ],
)
def test_a_fault_in_the_last_row_is_reported_by_row(read, last, message):
    with pytest.raises(UserError, match=f"d.jsonl, row 3: {message}"):
        read(JSONL + last)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", None, "cannot read .*d.jsonl: No such file"),
        ("d.jsonl", "\n", "has no rows"),
        ("d.jsonl", JSONL.encode("utf-16"), "not UTF-8"),
        ("d.parquet", JSONL, "not valid Parquet"),
        ("d.xlsx", JSONL, "must end in"),
        ("d.csv", "prompt,answer\na,1\nb,c,2", "row 3: 3 cells"),
        ("d.csv", 'prompt,answer\n"a,1', "not valid CSV"),
        ("d.csv", "prompt,answer\na,1\nb,", "row 3: no value for 'answer'; the row has prompt\\."),
        ("d.jsonl", json.dumps(ROWS, indent=1), "must be named .json"),
        ("d.json", " [ ] ", "has no rows"),
        ("d.json", json.dumps(ROWS)[:-3], "row 2: not valid JSON"),
        ("d.json", json.dumps(ROWS)[:-1], "row 2: not valid JSON"),
        ("d.json", json.dumps(ROWS) * 2, "more after the array"),
        pytest.param("d.jsonl", "[" * 10**5, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name=name)


@pytest.mark.parametrize("block", [1, 7, 64])
def test_a_json_array_reads_the_same_in_blocks_of_any_size(tmp_path, monkeypatch, block):
    rows = [{"a": '],"' * i, "b": [10**i, {"c": None}]} for i in range(12)]
    monkeypatch.setattr(files, "_BLOCK", block)
    for indent in (None, 3):
        (tmp_path / "d.json").write_text(json.dumps(rows, indent=indent))
        assert [row for _, row in files.read_rows(str(tmp_path / "d.json"), "train")] == rows


@pytest.mark.parametrize("form", ["csv", "jsonl", "saved"])
def test_a_data_set_s_answers_stay_text(read, tmp_path, monkeypatch, form):
    import datasets

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    if form == "saved":
        datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "set")
    else:
        text = JSONL if form == "jsonl" else 'prompt,answer\n1+1=,007\n"a, b\nc",NA\n'
        (tmp_path / f"set/train.{form}").write_text(text)
    assert texts(read(None, name="set")) == EXPECTED


def test_rows_from_python_are_read_but_never_written_or_sent(read, tmp_path):
    import datasets

    table = datasets.Dataset.from_list(ROWS[::-1]).select([1, 0])
    for rows in (ROWS, table, table.to_iterable_dataset(), [ROWS[:1], table.select([1])]):
        assert texts(read(None, train=rows)) == EXPECTED
        assert "007" not in as_yaml(read.config)
        assert b"007" not in pickle.dumps(read.config)
    assert texts(read(None, train=copy.deepcopy(read.config).data.train)) == EXPECTED
    with pytest.raises(UserError, match=r"data\.train, row 3: no value for 'answer'"):
        read(None, train=[*ROWS, {"prompt": "x"}])
    with pytest.raises(UserError, match="has the splits train"):
        read(None, train=datasets.DatasetDict(train=table))
    with pytest.raises(UserError, match="came from Python"):
        read(None, "data.train=<list from Python>")


def test_a_template_fills_in_columns_whose_text_stays_text(read):
    row = {"q": "{answer} {{x}} \\1", "more": {"n": [4, 5]}, "hint": "", "answer": "secret"}
    template = r"data.prompt_template={q}{hint}: {more.n[1]} of {more.n}, \boxed{} or \boxed{{{more[n][0]}}}"
    prompt = read([row], template, "data.system_prompt=be {brief}").train[0]
    assert prompt.messages == [
        {"role": "system", "content": "be {brief}"},
        {"role": "user", "content": r"{answer} {{x}} \1: 5 of [4, 5], \boxed{} or \boxed{4}"},
    ]
    csv = read("q,hint,answer\nx,,1", "data.prompt_template={q}:{hint}", "data.system_prompt=y", name="d.csv")
    assert texts(csv) == [("s:y<end>u:x:<end>a:", "1")]


def test_a_template_rewrites_the_last_user_message_and_a_row_keeps_its_system_message(read):
    chat = [{"role": role, "content": role[:2]} for role in ("system", "user", "assistant", "user")]
    inputs = read([{"prompt": chat, "answer": 1}], "data.prompt_template={prompt}?", "data.system_prompt=x")
    assert texts(inputs) == [("s:sy<end>u:us<end>a:as<end>u:us?<end>a:", 1)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt_template": "{question}"}, "row 1: no value for 'question'.*data.prompt_template"),
        ({"prompt_template": "{prompt.__class__}"}, "no value for 'prompt.__class__'"),
        ({"prompt_template": "{{ prompt }}"}, "names no column"),
        ({"prompt_template": '{prompt} {"a": 1}'}, "Write {{ and }}"),
        ({"prompt_template": "{prompt} }"}, "Write {{ and }}"),
        ({"system_prompt": "x", "raw_text": True}, "data.system_prompt"),
        ({"weights": (1, 2)}, "there are 2, for 1 sources"),
        ({"weights": (0,)}, "above 0"),
    ],
)
def test_keys_that_cannot_work_are_refused(read, keys, message):
    with pytest.raises(UserError, match=message):
        read(ROWS, **keys)


def test_other_columns_join_extra_info_below_its_own_entries(read):
    row = {"prompt": "x", "answer": 1, "level": 2, "index": 3, "none": None, "extra_info": {"index": 4}}
    prompt = read([row]).train[0]
    assert (prompt.extra_info, prompt.row) == ({"level": 2, "index": 4}, row)


@pytest.mark.parametrize("seed", range(8))
def test_sources_keep_to_their_shares_and_each_has_whole_passes(seed):
    rng = random.Random(seed)
    shares = [(rng.randint(1, 9), rng.choice([0.1, 0.25, 1, 3, 7])) for _ in range(rng.randint(1, 5))]
    rows = [(source, row) for source, (count, _) in enumerate(shares) for row in range(count)]
    order, again = (PromptOrder(rows, shuffle=True, seed=seed, shares=shares) for _ in range(2))
    drawn, seen, total = [order[draw] for draw in range(300)], Counter(), sum(weight for _, weight in shares)
    for number, (source, _) in enumerate(drawn, 1):
        seen[source] += 1
        assert all(abs(seen[at] - number * weight / total) < 2 for at, (_, weight) in enumerate(shares))
    for source, (count, _) in enumerate(shares):
        own = [row for each, row in drawn if each == source]
        for start in range(0, len(own) - count + 1, count):
            assert sorted(own[start : start + count]) == list(range(count))
    assert all(again[draw] == drawn[draw] for draw in rng.sample(range(300), 50))


def test_weights_apply_to_the_files_in_their_order(read, tmp_path):
    (tmp_path / "b.csv").write_text("prompt,answer\nx,1")
    inputs = read(ROWS, f"data.train=[{tmp_path}/d.jsonl,{tmp_path}/b.csv]", "data.weights=[1,3]")
    assert Counter(inputs.train[draw].ground_truth for draw in range(16)) == {"007": 2, "NA": 2, "1": 12}


def test_the_order_and_the_fingerprint_of_the_first_release_hold(read):
    order = PromptOrder(range(70_000), shuffle=True, seed=3)
    for epoch in (1, 0):
        table = np.random.default_rng([3, epoch]).permutation(70_000)
        assert [order[70_000 * epoch + at] for at in range(0, 70_000, 99)] == table[::99].tolist()
    inputs = read(ROWS)
    tokens = [
        np.array(inputs.tokenizer.encode(text), np.int32).tobytes() + b"\xff" * 4 for text, _ in EXPECTED
    ]
    saved = hashlib.sha256(b"".join(tokens)).hexdigest()
    assert inputs.train.has_fingerprint(saved)
    assert not read(ROWS[::-1]).train.has_fingerprint(saved)


@pytest.fixture
def few_samples(monkeypatch):
    """Makes a few hundred rows a large file."""
    monkeypatch.setattr(lengths, "_SAMPLE", 0)


def sentences(seed, count):
    rng = random.Random(seed)
    words = [
        "the",
        "apples",
        "Zoë",
        "12",
        "$3.50",
        "a",
        "",
        "",
        "\n",
        "x\n\ny",
        "数学",
        "<end>",
        '"so"',
        "q" * 60,
    ]
    return ["w " + " ".join(rng.choices(words, k=rng.randint(1, 25))) for _ in range(count)]


def trained_tokenizer(kind, template):
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    learner = tokenizers.trainers.BpeTrainer(
        vocab_size=70, special_tokens=["<unk>", "<end>"], show_progress=False
    )
    core.train_from_iterator(sentences(99, 50), learner)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("shown", ["m.content | trim", "m.content * 2"])
def test_exactly_the_overlong_rows_are_dropped_though_few_are_tokenised(read, kind, shown):
    tokenizer = trained_tokenizer(kind, f"{{% for m in messages %}}the:{{{{ {shown} }}}}<end>{{% endfor %}}")
    chats = [[{"role": "user", "content": text}] * (1 + at % 2) for at, text in enumerate(sentences(0, 900))]
    whole = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    rows = [{"prompt": chat, "answer": 1} for chat in chats]
    for limit in (60, 120, 240):
        inputs = read(rows, f"data.max_prompt_tokens={limit}", "data.overlong=drop", tokenizer=tokenizer)
        kept = [tokens for tokens in whole if len(tokens) <= limit]
        assert [prompt.tokens.tolist() for prompt in inputs.train.prompts] == kept
        assert inputs.longest >= max(map(len, kept)) + 16


@pytest.mark.usefixtures("few_samples")
def test_rows_whose_words_are_overrated_do_not_hide_what_the_template_adds(read):
    tokenizer = trained_tokenizer("bytes", "{{ 'apples ' * 40 }}{{ messages[0].content }}")
    prompts = ["q" * 60] * 300 + ["apples" + " apples" * 29]  # a long word counts a token for each byte
    first, last = (len(tokenizer.encode("apples " * 40 + prompts[at])) for at in (0, -1))
    assert first < 60 < last
    rows = [{"prompt": prompt, "answer": 1} for prompt in prompts]
    with pytest.raises(UserError, match=f"row 301: the prompt has {last}"):
        read(rows, f"data.max_prompt_tokens={last - 1}", tokenizer=tokenizer)


@pytest.mark.usefixtures("few_samples")
def test_a_row_is_named_for_its_file_at_a_url_and_after_the_file_is_gone(read, tmp_path):
    inputs = read([{"prompt": f"{i:03}", "answer": i} for i in range(300)])
    assert read(None, f"data.train=file://{tmp_path}/d.jsonl").train[299].data_source == "d"
    (tmp_path / "d.jsonl").unlink()
    assert inputs.train[299].data_source == "d"


def test_a_web_address_may_have_a_query(read, tmp_path):
    (tmp_path / "d.jsonl").write_text(JSONL)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            inputs = read(None, f"data.train=http://127.0.0.1:{server.server_port}/d.jsonl?sig=a.b/c")
        finally:
            server.shutdown()
    assert (texts(inputs), inputs.train[0].data_source) == (EXPECTED, "d")


@pytest.mark.usefixtures("few_samples")
def test_a_large_file_is_checked_to_its_end_in_memory_that_does_not_grow(read, monkeypatch):
    tokenizer, rendered, peaks = tiny_models.tokenizer(), [], []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: rendered.append(1) or render(*a, **k)
    )
    rows = [{"prompt": f"{i % 90} + {i % 7} " * 9, "answer": i} for i in range(6000)]
    for count in (1000, 1000, 6000):
        read(rows[:count], tokenizer=tokenizer)
        rendered.clear()
        tracemalloc.start()
        inputs = read(None, tokenizer=tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(rendered) < 30
    assert peaks[2] - peaks[1] < 16 * 5000
    assert inputs.train[5999].ground_truth == 5999
    for last, message in (
        ({"prompt": "x"}, "no value"),
        ({"prompt": "x" * 236, "answer": 1}, "the prompt has 241"),
    ):
        with pytest.raises(UserError, match=f"row 6001: {message}"):
            read([*rows, last])


@pytest.mark.usefixtures("few_samples")
def test_the_fingerprint_follows_the_prompts_and_not_the_limits_or_the_answers(read):
    rows = [{"prompt": f"{i:03}", "answer": i} for i in range(300)]
    saved = read(rows).train.fingerprint()
    assert read([*rows[:-1], rows[-1] | {"answer": 0}], "data.max_prompt_tokens=8").train.has_fingerprint(
        saved
    )
    assert not read([*rows[:-1], rows[0]]).train.has_fingerprint(saved)
    assert not read(rows, "data.chat_template_kwargs.enable_thinking=false").train.has_fingerprint(saved)


@pytest.mark.usefixtures("few_samples")
def test_the_sampler_s_cache_is_compared_with_the_true_longest_prompt(read):
    rows = [{"prompt": f"{i:03}", "answer": i} for i in range(300)]
    assert read(rows, "rollout.cache_tokens=24").longest == 24
    with pytest.raises(UserError, match=r"cache_tokens: 23 cannot hold .*\(24\)"):
        read(rows, "rollout.cache_tokens=23")


@pytest.mark.usefixtures("few_samples")
def test_a_row_that_the_template_singles_out_is_refused_when_it_is_drawn(read):
    rows = [{"prompt": f"{i:03}", "answer": i} for i in range(300)]
    inputs = read(
        rows, "data.chat_template={{ messages[0].content }}{{ 'x' * 300 * (messages[0].content == '299') }}"
    )
    with pytest.raises(UserError, match="row 300: the prompt has 303 tokens"):
        inputs.train[299]


def examples(kind, rows, **keys):
    model = load_config(Config, None, [f"model.path={tiny_models.folder()}", *_REQUIRED]).model
    return read_examples(ExampleConfig(model=model, data=kind(train=rows, shuffle=False, **keys)), print)


_REQUIRED = ["data.train=d.csv", "reward.function=gsm8k", "rollout.backend=native"]
_CHAT = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (ChatOptions, {"prompt": "x", "answer": "y"}),
        (ChatOptions, {"messages": _CHAT}),
        (PairOptions, {"prompt": "x", "chosen": "y", "rejected": "z"}),
        (PairOptions, {"prompt": "x", "chosen": _CHAT[1:], "rejected": [_CHAT[1] | {"content": "z"}]}),
        (PairOptions, {"chosen": _CHAT, "rejected": [_CHAT[0], _CHAT[1] | {"content": "z"}]}),
    ],
)
def test_examples_take_the_template_and_the_system_prompt(kind, row):
    inputs = examples(kind, [row | {"n": 3}], prompt_template="{n} {prompt}?", system_prompt="hi")
    line = inputs.train[0].lines[0]
    assert inputs.tokenizer.decode(line.tokens) == "s:hi<end>u:3 x?<end>a:y<end>"
    assert inputs.tokenizer.decode(line.tokens[line.trained]) == "y<end>"


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize("kind", [ChatOptions, PairOptions])
def test_exactly_the_overlong_examples_are_dropped(kind):
    rng = random.Random(0)
    rows = [
        {
            name: letter * rng.randint(1, 40)
            for name, letter in (("prompt", "x"), ("chosen", "y"), ("rejected", "z"))
        }
        for _ in range(400)
    ]
    keys = {"answer_key": "chosen"} if kind is ChatOptions else {}
    replies = [max(len(row["chosen"]), 0 if keys else len(row["rejected"])) for row in rows]
    kept = [at for at, row in enumerate(rows) if len(row["prompt"]) + replies[at] + 6 <= 70]
    inputs = examples(kind, rows, max_tokens=70, overlong="drop", **keys)
    assert [each.place for each in inputs.train.prompts] == [f"data.train, row {at + 1}" for at in kept]
