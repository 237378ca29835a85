"""Run with `UPDATE_DOCS=1 pytest tests/test_docs.py` to write the reference page again."""

import itertools
import os
import re
from pathlib import Path

import pytest
import tiny_models
import yaml

from treadle.trainer.config import describe_keys, load_config

ROOT = Path(__file__).parent.parent


def test_the_reference_page_is_what_the_dataclasses_say(ppo):
    lines = [
        "# Configuration",
        "",
        "Every key of `treadle ppo`. This page is made from the options' dataclasses.",
    ]
    for section, keys in itertools.groupby(describe_keys(ppo.Config), lambda key: key[0].partition(".")[0]):
        lines += ["", f"## {section}", "", "| key | default | meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | `{default}` | {meaning} |" for name, default, meaning in keys]
    page, text = ROOT / "docs/configuration.md", "\n".join(lines) + "\n"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(text)
    assert page.read_text() == text


@pytest.mark.parametrize("package", ["protocol", "engines", "rollout"])
def test_the_example_in_a_readme_runs(package):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / f"packages/{package}/README.md").read_text(), re.DOTALL
    )
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_models.folder()), names)
    assert names.keys() & {"batch", "sampler"}


def test_the_kubernetes_job_s_command_is_a_valid_config(ppo):
    job = yaml.safe_load((ROOT / "configs/cluster/rayjob.yaml").read_text())["spec"]
    overrides = [word for word in job["entrypoint"].split() if "=" in word]
    cluster = load_config(ppo.Config, ROOT / "configs/quickstart.yaml", overrides).cluster
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert (cluster.workers, cluster.nodes) == (group["replicas"] * gpus, group["replicas"] + 1)
