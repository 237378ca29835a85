import ast
import re
import sys
import tomllib
from pathlib import Path

import torch

from treadle import algos

PACKAGE = Path(__file__).parents[1]


def test_the_readme_example_gives_the_policy_gradient():
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    expected = torch.tensor([[-1.0], [1], [1], [-1]]) * 0.5**0.5 * names["mask"] / 8
    torch.testing.assert_close(names["logp"].grad, expected)


def test_torch_is_the_only_requirement_and_the_only_import():
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    assert [re.split(r"\W", requirement)[0] for requirement in project["dependencies"]] == ["torch"]

    imported = set()
    for path in Path(algos.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    outside = {name.split(".")[0] for name in imported if not name.startswith("treadle.algos")}
    assert outside - sys.stdlib_module_names == {"torch"}
