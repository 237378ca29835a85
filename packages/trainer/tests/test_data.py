import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny_models

from treadle.protocol import UserError
from treadle.trainer import Config, load_config
from treadle.trainer.data import read_inputs

ROWS = [{"prompt": "1+1=", "answer": "007"}, {"prompt": "a, b\nc", "answer": "NA"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides, name="d.jsonl", needs_answer=True, say=print):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        base = [
            f"model.path={tiny_models.folder()}",
            f"data.train={tmp_path / name}",
            "reward.function=gsm8k",
        ]
        base += ["rollout.backend=native", "rollout.max_tokens=16", "data.shuffle=false"]
        return read_inputs(load_config(Config, None, [*base, *overrides]), (), say, needs_answer=needs_answer)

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
    ],
)
def test_a_bad_file_is_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name=name)
