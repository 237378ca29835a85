"""Scores a response's program by test cases, in the sandbox."""

import asyncio
import contextlib
import json
import re
import secrets
import textwrap
from typing import Any

from treadle.rollout.rewards.options import RewardFailure, Score
from treadle.rollout.sandbox import Sandbox, ToolFailure

# A block's language, its code and its closing fence. One that is never closed ends the search.
_BLOCK = re.compile(r"```([\w+#-]*)[ \t]*\n(.*?)(?:(```)[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)

# A program that exits early, even with status 0, does not print the mark. unittest exits when it is done.
_TEST = """
try:
    exec({test!r})
except SystemExit as _exit:
    import traceback as _traceback
    *_, (_frame, _) = _traceback.walk_tb(_exit.__traceback__)
    if _exit.code or _frame.f_globals["__name__"] != "unittest.main":
        raise
print({mark!r})
"""

# It prints the result on a line of its own, and the comparison is made outside the sandbox.
_CALL = """
import json as _json, sys as _sys
_function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
print("\\n" + _json.dumps(_function(*_json.load(_sys.stdin))))
"""


async def code_tests(sandbox: Sandbox, *, solution_str: str, ground_truth: Any, **_: Any) -> Score:
    """The share of the cases that the last block of Python passes. Each case has a sandbox of its own."""
    code, cases = _program(solution_str.rpartition("</think>")[2]), _cases(ground_truth)
    results = await asyncio.gather(
        *(_passes(sandbox, code, **case) for case in cases), return_exceptions=True
    )
    for result in results:
        if isinstance(result, BaseException):
            raise RewardFailure(str(result)) if isinstance(result, ToolFailure) else result
    passed = results.count(True)
    return {"score": passed / len(cases), "all_passed": float(passed == len(cases))}


def _program(text: str) -> str:
    """A block with no language comes second, since it is often the program's output."""
    blocks = [(language.lower(), code) for language, code, closed in _BLOCK.findall(text) if closed]
    for languages in (("python", "python3", "py"), ("",)):
        if found := [code for language, code in blocks if language in languages]:
            return textwrap.dedent(found[-1])
    return text


def _cases(tests: Any) -> list[dict[str, Any]]:
    match tests := _decoded(tests):
        case str() if tests.strip():
            return [{"test": tests}]
        case [_, *_] if all(isinstance(test, str) for test in tests):
            return [{"test": test} for test in tests]
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            pairs = zip(inputs, outputs, strict=True)
            return [
                {"given": given, "expected": wanted, "name": tests.get("fn_name")} for given, wanted in pairs
            ]
    raise RewardFailure(
        f"the answer must be test code, a list of such, or as many 'inputs' as 'outputs', not {tests!r:.100}"
    )


async def _passes(
    sandbox: Sandbox,
    code: str,
    test: str = "",
    given: Any = None,
    expected: Any = None,
    name: str | None = None,
) -> bool:
    if test:
        mark = secrets.token_hex()
        result = await sandbox.python(_as_module(code) + _TEST.format(test=test, mark=mark))
        return result.ok and mark in result.stdout
    if name:
        arguments = [_decoded(line) for line in given.splitlines()] if isinstance(given, str) else given
        result = await sandbox.python(_as_module(code) + _CALL.format(name=name), json.dumps(arguments))
        value = _decoded(result.stdout.rstrip().rpartition("\n")[2])
        return result.ok and (expected in (value, [value]) or _decoded(expected) == value)
    result = await sandbox.python(code, _text(given))
    return result.ok and _lines(result.stdout) == _lines(_text(expected))


def _as_module(code: str) -> str:
    """Runs `code` without its `if __name__ == "__main__"` block, and keeps its syntax to itself.

    The signatures that problems give use `List` and its kin without an import.
    """
    return (
        "exec('from typing import *', _names := {'__name__': 'solution'})\n"
        f"exec({code!r}, _names)\nglobals().update(_names, __name__='__main__')"
    )


def _decoded(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
