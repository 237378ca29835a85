import json
import random
import string

import pytest

from treadle.trainer.tracking import HIDDEN, Secrets

KEY = "q7Zr2mXv9LpT4wKd8sNb"
PLAIN = "opensesame"  # only its name or its place shows what it is

HOLDERS = [
    ("judge.url", f"https://me:{PLAIN}@judge.test/v1"),
    ("judge.url", f"https://me:a/b@{PLAIN}@judge.test/v1"),
    ("judge.url", f"https://{PLAIN}@judge.test/v1"),
    ("judge.key_variable", KEY),
    ("judge.request", {"api_key": PLAIN}),
    ("judge.request", {"extra_headers": {"Helicone-Id": PLAIN}}),
    ("sandbox.url", f"http://box.test:8080/run_code?k={PLAIN}"),
    ("classifier.url", f"http://rm.test/{KEY}/"),
    ("data.train", [f"https://b.test/a.parquet?X-Amz-Expires=60&X-Amz-Signature={KEY}"]),
    ("data.train", [{"path": f"zip://a.csv::sftp://me:{PLAIN}@files.test/a.zip"}]),
    ("data.val", f"https://b.test/a.csv?sv=2024-01-01&sig={PLAIN}%3D"),
    ("run.checkpoints", f"s3://id:{PLAIN}@bucket/run"),
    ("agent.mcp", [f"https://mcp.test/s/{KEY}/mcp"]),
    ("agent.mcp", [f"https://mcp.test/mcp?tavilyApiKey={PLAIN}"]),
    ("agent.mcp", [f"npx server --api-key {PLAIN} --verbose"]),
    ("agent.mcp", [f"npx server --token='{PLAIN} two'"]),
    ("agent.mcp", [f"env SEARCH_KEY={PLAIN} server"]),
    ("agent.mcp", [f"docker run --env=GITHUB_TOKEN={PLAIN} image"]),
    ("agent.mcp", [f'npx remote https://mcp.test --header "Authorization: Bearer {PLAIN}"']),
    ("agent.mcp", [f'npx remote --header "X-Api-Key: {PLAIN}"']),
    ("agent.mcp", [f"""server --config '{{"password": "{PLAIN}"}}'"""]),
    ("agent.mcp", [f"server postgresql://me:{PLAIN}@db.test/sales"]),
    ("agent.mcp", [f"server -k {KEY}"]),
    ("reward.options", {"clientSecret": PLAIN}),
    ("reward.options", {"openai_key": KEY}),
    ("reward.options", {"anything": f"sk-{KEY}"}),
    ("reward.options", {"credentials": {"a": [PLAIN]}}),
    ("rollout.server_env", {"HF_TOKEN": PLAIN}),
    ("rollout.server_options", {"hf-token": PLAIN}),
    ("model.overrides", {"token": PLAIN}),
]


def holding(key, value):
    section, name = key.split(".")
    return {section: {name: value}}


@pytest.mark.parametrize(("key", "value"), HOLDERS)
def test_a_secret_leaves_the_config_and_the_messages_that_quote_it(key, value):
    secrets = Secrets(holding(key, value))
    for text in (json.dumps(secrets.config), secrets.hide(f"{key}: cannot use {value}: refused")):
        assert HIDDEN in text
        assert PLAIN not in text
        assert KEY not in text
    assert Secrets(secrets.config).config == secrets.config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.path", "/cache/models--a--b/snapshots/12fd25f77366fa6b3b4b768ec3050bf629380bac"),
        ("model.overrides", {"eos_token_id": 2, "num_key_value_heads": 4, "pad_token": "[PAD]"}),
        ("data.train", ["hf://datasets/a/b@main/c.parquet", "https://h.test:8443/a@b/c.csv?download=true"]),
        ("data.train", [{"path": "abfs://container@account.test/a.csv", "prompt_key": "question"}]),
        ("data.chat_template", "{% set token='x' %}"),
        ("data.answer_key", "answer"),
        ("judge.url", "https://a.test/deployments/gpt-4o-mini-2024-07-18?api-version=2024-06-01"),
        ("judge.key_variable", "OPENAI_API_KEY"),
        ("judge.request", {"max_tokens": 5, "temperature": 0.0}),
        ("agent.mcp", ["npx -y @modelcontextprotocol/server-filesystem --max-tokens 100 /data"]),
        ("reward.options", {"answer_key": "final", "think_token": "think", "use_auth": True}),
        ("reward.options", {"answer_token": "Answer:", "marker_token": "####"}),
        ("reward.routes", {"guess_the_password": "games.py:score"}),
        ("model.path", "/models/hf_Qwen25Math7BInstructMerged"),
        ("rollout.server_env", {"TOKENIZERS_PARALLELISM": "false"}),
        ("algorithm.aggregation", "token-mean"),
    ],
)
def test_what_is_no_secret_stays(key, value):
    assert Secrets(holding(key, value)).config == holding(key, value)


def test_a_secret_is_hidden_where_nothing_marks_it(monkeypatch):
    monkeypatch.setenv("JUDGE", "from-the-judge")
    monkeypatch.setenv("WANDB_API_KEY", "from-the-tracker")
    secrets = Secrets({"judge": {"key_variable": "JUDGE", "url": "http://me:p%40ssword@judge.test"}})
    said = "401: p@ssword, from-the-judge and from-the-tracker are wrong"
    assert secrets.hide(said) == f"401: {HIDDEN}, {HIDDEN} and {HIDDEN} are wrong"
    response = "see https://a.test/?q=cats and set password=hunter2"
    assert secrets.hide_known([{"text": response}, "p@ssword"]) == [{"text": response}, HIDDEN]


def test_a_message_that_quotes_a_model_s_loop_stays():
    assert Secrets().hide("x=" * 5000) == "x=" * 5000


def test_hiding_twice_changes_nothing_more():
    draw = random.Random(0)
    parts = [
        *string.punctuation,
        " ",
        "https://",
        "--token",
        "API_KEY=",
        "me:",
        "host",
        KEY,
        "Bearer ",
        "?a=",
    ]
    for _ in range(500):
        once = Secrets({"agent": {"mcp": ["".join(draw.choices(parts, k=8))]}}).config
        assert Secrets(once).config == once
