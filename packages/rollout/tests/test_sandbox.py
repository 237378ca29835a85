"""Each test that needs bubblewrap is skipped on a machine where it does not run."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from scripted import QUESTION, Script, answers, call, play, serving, tokenizer

from treadle.protocol import Sampling, UserError
from treadle.rollout import (
    Agent,
    AgentOptions,
    Chat,
    RewardFailure,
    RewardOptions,
    Rewards,
    Sandbox,
    SandboxOptions,
    Task,
    ToolFailure,
)
from treadle.rollout.rewards import code_tests

PROBE = "bwrap --unshare-all --unshare-user --disable-userns --ro-bind / / --proc /proc python3 -c pass"
if os.getuid() == 0:
    PROBE = f"setpriv --reuid=65534 --regid=65534 --clear-groups {PROBE}"
needs_bubblewrap = pytest.mark.skipif(
    subprocess.call(PROBE, shell=True, cwd="/", env={"PATH": "/usr/local/bin:/usr/bin:/bin"}) != 0,
    reason="bubblewrap 0.8 does not run here",
)


UNITTEST = """import unittest
class Test(unittest.TestCase):
    def test(self): assert f() == {}
unittest.main()"""


def run(code, **options):
    return asyncio.run(Sandbox(SandboxOptions(**options)).python(code))


def sandboxes():
    return [child for child in psutil.Process().children() if child.name() == "bwrap"]


@needs_bubblewrap
def test_a_file_and_the_environment_are_out_of_reach(monkeypatch):
    monkeypatch.setenv("A_SECRET", "hidden")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)  # so that only the sandbox keeps it out
        Path(folder, "note").write_text("hello")
        read, write = f"print(open('{folder}/note').read())", f"open('{folder}/new', 'w')"
        assert "FileNotFoundError" in run(read).stderr
        assert run(read, read_only=(folder,)).stdout == "hello\n"
        assert "Read-only" in run(write, read_only=(folder,)).stderr
    assert run("import os; print(os.environ.get('A_SECRET'))").stdout == "None\n"


@needs_bubblewrap
def test_a_server_on_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}).close()"
        exec(code)
        assert "ConnectionRefusedError" in run(code).stderr


@needs_bubblewrap
def test_time_memory_processes_disk_and_output_are_capped():
    assert run("while True: pass", timeout=0.3).limit == "time"
    assert "MemoryError" in run("bytearray(2**31)").stderr
    assert run("bytearray(2**24)").ok
    forks = "import os, time\nfor n in range(20):\n    os.fork() or time.sleep(60)\n    print(n, flush=True)"
    assert run(forks, processes=4).stdout.split() == ["0", "1", "2"]
    assert "No space" in run("for n in range(9): open(str(n), 'wb').write(bytes(2**19))", disk_mb=2).stderr
    flood = run("while True: print('x' * 999)", output_bytes=5000)
    assert (flood.limit, len(flood.stdout)) == ("output", 5000)
    assert not sandboxes()


@needs_bubblewrap
def test_a_workspace_keeps_its_files_and_outlives_its_commands():
    async def work():
        sandbox = Sandbox(SandboxOptions(timeout=2))
        async with sandbox.workspace() as ours, sandbox.workspace() as theirs:
            await ours.write("a b/it's.txt", "kept")
            results = [await ours.shell(command) for command in ("sleep 60 & exit 3", "sleep 60", "cat a*/*")]
            return [*results, await theirs.shell("ls")]

    assert list(map(str, asyncio.run(work()))) == [
        "[exit status 3]",
        "[stopped at the limit on time]",
        "kept",
        "",
    ]


@needs_bubblewrap
def test_coding_episodes_take_turns_for_a_workspace_and_leave_nothing():
    class Repair:
        async def reset(self, workspace):
            open_at_once.append(len(sandboxes()))
            self.workspace = workspace
            await workspace.write("sums.py", "three = 1 - 2")

        async def step(self, reply):
            return "", (await self.workspace.python("import sums; assert sums.three == 3")).ok, True

    async def work():
        options = AgentOptions(tools=("shell",), environment=Repair)
        async with Agent(options, Chat(tokenizer()), Sandbox(SandboxOptions(workspaces=1))) as agent:

            def episode(command):
                script = Script([call("shell", json.dumps({"command": command})), "Done."])
                return asyncio.create_task(agent.play(script, Task(QUESTION), Sampling(), 0))

            outcomes = await asyncio.gather(episode("sed -i s/-/+/ sums.py"), episode("true"))
            cancelled, inside = episode("sleep 60"), []
            while "sleep" not in [process.name() for process in inside if process.is_running()]:
                await asyncio.sleep(0.05)
                inside = [process for box in sandboxes() for process in box.children(recursive=True)]
            cancelled.cancel()
            await asyncio.wait([cancelled])
            return outcomes, inside

    open_at_once = []
    outcomes, inside = asyncio.run(work())
    assert [outcome.score["score"] for outcome in outcomes] == [1, 0]
    assert max(open_at_once) == 1
    alive = psutil.wait_procs(inside, timeout=2)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@needs_bubblewrap
def test_a_sandbox_that_is_killed_is_not_the_models_failure():
    async def work():
        async with Sandbox().workspace() as workspace:
            await workspace.shell("true")
            sandboxes()[0].kill()
            await workspace.shell("sleep 5")

    with pytest.raises(ToolFailure):
        asyncio.run(work())


@needs_bubblewrap
def test_a_sandboxs_failure_gives_no_score_even_if_the_users_code_catches_it():
    class Forgiving:
        def reset(self, workspace):
            self.workspace = workspace

        async def step(self, reply):
            await self.workspace.shell("true")
            sandboxes()[0].kill()
            with contextlib.suppress(Exception):
                await self.workspace.shell("sleep 5")
            return "", 0, True

    outcome = play(Script(["Done."]), environment=Forgiving)
    assert (outcome.score, outcome.stop_reason) == (None, "failed")
    assert "the sandbox failed" in outcome.failure


@needs_bubblewrap
def test_the_python_tool():
    script = Script([call("python", '{"code": "print(6 * 7)"}') + call("python", '{"code": "1 / 0"}'), "42"])
    right, wrong = answers(play(script, tools=("python",)))
    assert right == "42"
    assert wrong.endswith("ZeroDivisionError: division by zero\n[exit status 1]")


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "tests", "score"),
    [
        ("print(abs(int(input())))", {"inputs": ["1\n", "-2\n"], "outputs": ["1 \n", "-2"]}, 0.5),
        ("def f(a, b): return [a, b]", '{"fn_name": "f", "inputs": ["1\\n2"], "outputs": ["[1, 2]"]}', 1),
        (
            "class Solution:\n def f(self, a): return -a",
            {"fn_name": "f", "inputs": [[1]], "outputs": [-1]},
            1,
        ),
        ("def f(a): return 0", {"fn_name": "f", "inputs": [[1]], "outputs": [1]}, 0),
        (
            "def f(): return 1\nif __name__ == '__main__': input()",
            ["assert f() == 1", "assert f() == 2"],
            0.5,
        ),
        ("import os; os._exit(0)", "assert f() == 1", 0),
        ("def f(:", "assert f() == 1", 0),
        ("def f(): exit()", "assert f() == 1", 0),
        ("def f(): return 1", [UNITTEST.format(1), UNITTEST.format(2)], 0.5),
        ("def f(a: List[int]): return a[0]", {"fn_name": "f", "inputs": [[[1]]], "outputs": [1]}, 1),
    ],
)
def test_code_tests(code, tests, score):
    response = f"```python\nwrong\n```\nNo:\n```python\n{code}\n```\nIt prints\n```text\n1\n```"
    result = asyncio.run(code_tests(Sandbox(), solution_str=response, ground_truth=tests))
    assert result == {"score": score, "all_passed": score == 1}


@needs_bubblewrap
@pytest.mark.parametrize(
    "response",
    [
        "```python\nprint(1)\n```\nIt prints:\n```\n2\n```",
        "```python3\nprint(1)\n```",
        "Try this: ```python\nprint(1)\n```\nDone.",
        "1. Run it:\n   ```python\n   print(1)\n   ```",
        "```c++\nint x;\n```\nOr:\n```\nprint(1)\n```",
        "```python\nprint(len('```') - 2)```\n```python\nprint(",
    ],
)
def test_code_tests_finds_the_program(response):
    tests = {"inputs": [""], "outputs": ["1"]}
    assert asyncio.run(code_tests(Sandbox(), solution_str=response, ground_truth=tests))["score"] == 1


def test_nothing_runs_without_a_sandbox(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(UserError, match="only in a sandbox"):
        play(Script([]), tools=("python",))
    with pytest.raises(UserError, match="only in a sandbox"):
        asyncio.run(Rewards(RewardOptions(function="code_tests")).__aenter__())
    with pytest.raises(RewardFailure, match="bwrap"):
        asyncio.run(code_tests(Sandbox(), solution_str="", ground_truth="assert True"))


def test_commands_share_only_the_cores_that_this_process_may_use(monkeypatch):
    """More would slow one another until they time out, which counts against the model."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    events = []

    async def handle(_):
        events.append("start")
        await asyncio.sleep(0.05)
        events.append("end")
        return web.json_response({"run_result": {"status": "Finished"}})

    async def work():
        async with serving("/run_code", handle) as url, Sandbox(SandboxOptions(url=url)) as sandbox:
            await asyncio.gather(sandbox.python(""), sandbox.python(""))

    asyncio.run(work())
    assert events == ["start", "end"] * 2


def test_a_sandbox_fusion_server():
    results = {
        "good": {"status": "Finished", "return_code": 0, "stdout": "1\n", "stderr": ""},
        "slow": {"status": "TimeLimitExceeded", "return_code": None, "stdout": None, "stderr": None},
        "lost": None,
    }

    async def handle(request):
        body = await request.json()
        assert (body["language"], body["stdin"], body["run_timeout"]) == ("python", "in", 10)
        return web.json_response({"run_result": results[body["code"]]})

    async def work():
        async with serving("/run_code", handle) as url, Sandbox(SandboxOptions(url=url)) as sandbox:
            with pytest.raises(UserError, match="no workspace"):
                await sandbox.check(workspaces=True)
            return await asyncio.gather(
                *(sandbox.python(code, "in") for code in results), return_exceptions=True
            )

    good, slow, lost = asyncio.run(work())
    assert (good.ok, good.stdout, slow.ok, slow.limit) == (True, "1\n", False, "time")
    assert isinstance(lost, ToolFailure)
