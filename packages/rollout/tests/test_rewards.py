import asyncio
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from treadle.protocol import UserError
from treadle.rollout import RewardFailure, RewardOptions, RewardPool, rewards

MOODY = """
import os, signal, sys, time
import numpy

def score(solution_str, ground_truth):
    print("chatter on stdout does no harm")
    while solution_str == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if solution_str == "alarm":
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(5)
        except ZeroDivisionError:
            return 0.5
    return eval(solution_str)
"""


def score_all(function, responses, **options):
    async def run():
        async with RewardPool(RewardOptions(function=function, **options)) as pool:
            calls = [
                pool.score(data_source="s", solution_str=text, ground_truth="7", extra_info={"k": 2})
                for text in responses
            ]
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


@pytest.fixture
def moody(tmp_path):
    (tmp_path / "moody.py").write_text(MOODY)
    return f"{tmp_path / 'moody.py'}:score"


def test_numbers_and_dicts_become_figures(moody):
    responses = [
        "1",
        "True",
        "numpy.float32(0.25)",
        "{'score': 2, 'acc': False, 'pred': '3', 'x': None}",
        "alarm",
    ]
    expected = [{"score": 1}, {"score": 1}, {"score": 0.25}, {"score": 2, "acc": 0}, {"score": 0.5}]
    assert score_all(moody, responses) == expected


def test_each_kind_of_failure_is_described_and_spoils_no_other_call(moody):
    failures = {
        "1 / 0": "ZeroDivisionError: division by zero (" + moody.replace(":score", ", line 16)"),
        "float('nan')": "it returned nan",
        "{'score': float('inf')}": "it returned {'score': inf}",
        "{'reward': 1}": "it returned {'reward': 1}",
        "None": "it returned None",
        "'1'": "it returned '1'",
        "sys.exit(3)": "SystemExit: 3",
        "os._exit(4)": "status 4",
    }
    results = score_all(moody, [text for failure in failures for text in (failure, "1")], workers=1)
    assert results[1::2] == [{"score": 1}] * len(failures)
    for result, message in zip(results[::2], failures.values(), strict=True):
        assert isinstance(result, RewardFailure)
        assert message in str(result)


def test_more_hangs_than_workers_are_each_killed_and_nothing_is_left(moody):
    results = score_all(moody, ["hang", "1"] * 4, workers=2, timeout=1)
    assert results[1::2] == [{"score": 1}] * 4
    assert all("no answer in 1 s" in str(result) for result in results[::2])
    assert not psutil.Process().children()


def test_a_call_whose_worker_dies_is_sent_once_more(tmp_path):
    def dies(solution_str):
        with (tmp_path / solution_str).open("a") as calls:
            print(file=calls, flush=True)
            if calls.tell() <= int(solution_str):
                os.kill(os.getpid(), signal.SIGKILL)
        return 1

    once, twice = score_all(dies, ["1", "2"])
    assert once == {"score": 1}
    assert "status -9" in str(twice)
    assert (tmp_path / "2").read_text() == "\n\n"


def test_workers_that_are_killed_while_idle_fail_no_call():
    async def run():
        async with RewardPool(RewardOptions(function="exact_match")) as pool:
            call = functools.partial(
                pool.score, data_source="", solution_str="7", ground_truth="7", extra_info=None
            )
            await asyncio.gather(call(), call(), call())
            for child in psutil.Process().children():
                if "worker.py" in " ".join(child.cmdline()):
                    child.kill()
            return [await call(), *await asyncio.gather(call(), call(), call())]

    assert asyncio.run(run()) == [{"score": 1}] * 4


def test_a_hung_worker_dies_with_a_trainer_that_is_killed(tmp_path):
    marker = tmp_path / "pid"
    program = f"""
import asyncio, os
from treadle.rollout import RewardOptions, RewardPool
def hang():
    os.symlink(str(os.getpid()), {str(marker)!r})
    while True: pass
async def main():
    async with RewardPool(RewardOptions(function=hang)) as pool:
        await pool.score(data_source="", solution_str="", ground_truth=None, extra_info=None)
asyncio.run(main())
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": ":".join(sys.path)}
    ) as trainer:
        while not marker.is_symlink() and trainer.poll() is None:
            time.sleep(0.05)
        worker = psutil.Process(int(marker.readlink().name))
        trainer.send_signal(signal.SIGKILL)
    for _ in range(200):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    worker.kill()
    pytest.fail("the worker lives on")


def test_a_function_gets_the_arguments_that_it_takes():
    async def waits(extra_info):
        await asyncio.sleep(0)
        return extra_info["k"]

    assert score_all(waits, [""]) == [{"score": 2}]
    assert score_all(lambda **given: len(given), [""]) == [{"score": 4}]
    assert score_all(lambda ground_truth, scale=2: int(ground_truth) * scale, [""]) == [{"score": 14}]
    assert score_all("last_number", ["so 7.", "8"]) == [{"score": 1}, {"score": 0}]


def test_a_reward_file_imports_the_files_beside_it(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/neighbour.py").write_text("VALUE = -7")
    monkeypatch.chdir(tmp_path / "here")
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    (tmp_path / "random.py").write_text("import neighbour\ndef f(): return neighbour.VALUE")
    assert score_all(f"{tmp_path / 'random.py'}:f", [""]) == [{"score": 3}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", r"No module named 'no_such_module' \(.*score.py, line 1\)"),
        ("def f(:", r"SyntaxError.*line 1"),
        ("def g(): pass", "has no function 'f'"),
        ("def f(response, /): pass", "called by keyword"),
        ("import os; os._exit(9)", "status 9"),
        (None, "No such file"),
    ],
)
def test_a_function_that_does_not_load_is_the_users_error(source, message, tmp_path):
    if source:
        Path(tmp_path / "score.py").write_text(source)
    with pytest.raises(UserError, match=rf"reward\.function.*{message}"):
        score_all(f"{tmp_path / 'score.py'}:f", [])


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("29 - 15 = 14.", "14", True),
        ("14, or rather 15", 14, False),
        ("It costs $1,234.50", 1234.5, True),
        ("-3", "3", False),
        ("it is -$3", "-3", True),
        ("10-3", "3", True),
        ("1,2", "2", True),
        (".5", "0.50", True),
        ("no idea", "0", False),
        ("72", "48 + 24 = 72\n#### 72", True),
    ],
)
def test_last_number(response, answer, right):
    assert rewards.last_number(response, answer) == right


def test_gsm8k_wants_its_marker_and_exact_match_the_whole_text():
    assert [rewards.gsm8k(text, "#### 5") for text in ("#### 4 #### 5 (not 6)", "5", "5 ####")] == [1, 0, 0]
    assert [rewards.exact_match(text, "007") for text in (" 007\n", "7")] == [1, 0]
    assert [rewards.exact_match("5", answer) for answer in (5.0, ["4", "5"], 6, [])] == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="no number"):
        rewards.last_number("5", "five")
