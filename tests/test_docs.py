"""The docs' blocks run, their links lead somewhere, and the reference is what the dataclasses say.

Write the reference again with `UPDATE_DOCS=1 pytest tests/test_docs.py -k reference`.
"""

import itertools
import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import yaml
from docs_reader import FENCE, Reader, furnish

from treadle.trainer.config import describe_keys, load_config

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "packages/*/README.md")
    for page in ROOT.glob(pattern)
)
# The runs that a page takes for granted.
EARLIER_RUNS = {
    "docs/evaluation.md": ["quickstart"],
    "docs/export.md": ["example"],
    "docs/tracking.md": ["first", "second"],
}
# What following a page leaves behind, so that it cannot pass by having only its configs checked.
RESULTS = {
    "README.md": ["runs/quickstart/model", "runs/mine/model", "runs/mine/report.html"],
    "docs/task.md": ["runs/orders/report.html", "runs/orders/eval.json", "orders-bf16/config.json"],
    "docs/distillation.md": ["runs/distill/model"],
    "docs/evaluation.md": ["out.parquet", "runs/a/eval.json"],
    "docs/export.md": ["my-model/config.json"],
    "docs/finetuning.md": ["runs/sft/model", "runs/dpo/model", "runs/judge/model"],
    "docs/migrating.md": ["run.yaml"],
    "docs/python.md": ["runs/brevity/model"],
    "docs/tracking.md": ["runs/first/report.html", "report.html"],
}
# The command that each is set against in the reference.
BASES = {
    "sft": "ppo",
    "reward_model": "sft",
    "dpo": "ppo",
    "distill": "ppo",
    "generate": "ppo",
    "eval": "generate",
    "export": None,
}
FORMS = {
    "dpo": "It samples and scores only with `rollout`, and then `data` and `run` are as in `ppo`.",
    "eval": "Without `model` it reads responses, and takes no key that samples.",
}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """In a folder with the files that the docs name, and with the apps where a wheel has them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # a command sets its own
    apps = types.ModuleType("treadle.apps")
    apps.__path__ = [str(ROOT.absolute() / "apps")]
    monkeypatch.setitem(sys.modules, apps.__name__, apps)
    furnish()
    yield Reader()
    for name in [name for name in sys.modules if name.startswith("treadle.apps.")]:
        del sys.modules[name]


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in (ROOT / page).read_text()])
def test_the_blocks_of_a_page_run(page, reader):
    if runs := EARLIER_RUNS.get(page):
        reader.follow("```sh\ntreadle ppo --config FILE run.dir=earlier\n```")
        for name in runs:
            shutil.copytree("earlier", f"runs/{name}")
    reader.follow((ROOT / page).read_text())
    assert [path for path in RESULTS.get(page, []) if not Path(path).exists()] == []


@pytest.mark.parametrize(
    ("language", "block", "message"),
    [
        ("perl", "print 1;", "language"),
        ("sh", "frobnicate --now", "frobnicate"),
        ("sh", "treadle ppo --config FILE cluster.kind=ray actor.rate=1", "status 2"),
        ("sh", "treadle ppo --config FILE data.train=absent.jsonl", "status 2"),
        ("sh", "pip install 'treadle[absent]'", "absent"),
        ("sh", "./bazel run //benchmarks:head -- --absent", "--absent"),
        ("yaml", "rollout: {backend: vllm, n: 0}", "status 2"),
        ("python", "def stranger():\n    pass", "stranger"),
        ("python", "def compute_score(solution_str):\n    return 1 / ('a' in solution_str)", "failures"),
        ("python", "# unused.py\nprint(1)", "unused.py"),
    ],
)
def test_a_block_that_is_wrong_or_of_a_new_kind_fails(reader, language, block, message):
    with pytest.raises(AssertionError, match=message):
        reader.follow(f"```{language}\n{block}\n```")


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative one."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield Path(os.path.normpath(page.parent / path)) if path else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links(ROOT / page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file}#{anchor}"


def test_the_readme_names_every_page_and_command(app):
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in ROOT.glob("docs/*.md") if page not in linked] == []
    commands = prose(ROOT / "README.md").partition("## Commands")[2].partition("\n## ")[0]
    assert [name for name in app("cli").APPS if f"`{name}`" not in commands] == []


def section_of(key):
    return key[0].partition(".")[0]


def table(keys):
    cells = ((name, default, meaning.replace("|", r"\|")) for name, default, meaning in keys)
    rows = (f"| `{name}` | `{default}` | {meaning} |" for name, default, meaning in cells)
    return ["", "| key | default | meaning |", "|---|---|---|", *rows]


def lacking(keys, base_keys):
    """Those of `base_keys` that are not in `keys`, or their section if it is absent altogether."""
    names, sections = {key[0] for key in keys}, set(map(section_of, keys))
    absent = (key for key in base_keys if key[0] not in names)
    return dict.fromkeys(key[0] if section_of(key) in sections else section_of(key) for key in absent)


def test_the_reference_page_is_what_the_dataclasses_say(app):
    assert {*app("cli").APPS} == {"ppo", *BASES, "check", "report"}
    keys = {name: describe_keys(app(name).Config) for name in ("ppo", *BASES)}
    others = ", ".join(f"[`{name}`](#treadle-{name})" for name in BASES)
    lines = [
        "# Configuration",
        "",
        f"Every key of `treadle ppo`, and then what differs in {others}.",
        "`treadle check` takes the keys of the command that it checks.",
        "This page is made from the options' dataclasses.",
    ]
    for section, its_keys in itertools.groupby(keys["ppo"], section_of):
        lines += ["", f"## {section}", *table(its_keys)]
    for name, base in BASES.items():
        lines += ["", f"## treadle {name}"]
        assert (name in FORMS) == hasattr(app(name).Config, "forms")
        lines += ["", FORMS[name]] if name in FORMS else []
        if base:
            absent = ", ".join(f"`{key}`" for key in lacking(keys[name], keys[base]))
            but = f", except {absent}" if absent else ""
            lines += ["", f"It has the keys of `{base}`{but}. These are new or differ:"]
        lines += table(key for key in keys[name] if key not in keys.get(base, []))
    page, text = ROOT / "docs/configuration.md", "\n".join(lines) + "\n"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(text)
    assert page.read_text() == text


def test_the_kubernetes_job_s_command_is_a_valid_config(ppo):
    job = yaml.safe_load((ROOT / "configs/cluster/rayjob.yaml").read_text())["spec"]
    overrides = [word for word in job["entrypoint"].split() if "=" in word]
    cluster = load_config(ppo.Config, ROOT / "configs/quickstart.yaml", overrides).cluster
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert (cluster.workers, cluster.nodes) == (group["replicas"] * gpus, group["replicas"] + 1)
