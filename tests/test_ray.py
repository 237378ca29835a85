"""Training on real Ray: a private instance, and a cluster of two nodes of which one lacks the user's code."""

import asyncio
import json
import os
import platform
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import tiny_models
import torch

from treadle import trainer
from treadle.protocol import UserError

ROOT = Path(__file__).parent.parent
VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"
PATHS = {"PYTHONPATH": os.pathsep.join(sys.path)}

# `trouble` acts once, in the first process that comes by after the step has been written.
CODE = {
    "helpers/letters.py": """
import os, signal, time
from pathlib import Path

VOWELS = (Path(__file__).parent / "vowels.txt").read_text()

def trouble(name, act):
    plan = Path(os.environ["NOTES"], name)
    if plan.exists() and Path(plan.read_text()).exists():
        try:
            plan.unlink()
        except FileNotFoundError:
            return
        act()
""",
    "helpers/vowels.txt": "aeiou",
    "own.py": """
import os, signal, time
from helpers.letters import VOWELS, trouble

def vowels(solution_str):
    trouble("kill sampler", lambda: os.kill(os.getppid(), signal.SIGKILL))
    trouble("slow reward", lambda: time.sleep(25))
    return {"score": sum(map(solution_str.count, VOWELS)) / 8, "copied": "treadle-" in __file__}

def loss(logp, advantages):
    trouble("kill rank", lambda: os.kill(os.getpid(), signal.SIGKILL))
    trouble("hang rank", lambda: time.sleep(3600))
    return -logp * advantages
""",
}


def lines(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return tiny_models.plain(f"{folder}/model").state_dict()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(processes):
    return [p for p in psutil.wait_procs(processes, timeout=15)[1] if p.status() != psutil.STATUS_ZOMBIE]


def test_a_private_instance_is_closed_to_others_trains_as_one_process_does_and_dies_with_the_run(train, task):
    options = ["algorithm.advantage=gae", "algorithm.kl_coef=0.1", "actor.lr=1e-3", "data.val=val.jsonl"]
    options += ["run.save_every=2", "run.keep_checkpoints=1000"]
    command = [sys.executable, ROOT / "apps/ppo.py", *task, *options, "cluster.kind=ray", "cluster.workers=2"]
    with subprocess.Popen([*command, "run.steps=1000"], env=os.environ | PATHS) as run:
        try:
            wait_until(lambda: run.poll() is not None or Path("run/checkpoints/step_000004").exists())
            family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
            listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
            (raylet,) = (process for process in family if process.name() == "raylet")
            assert raylet.environ()["RAY_AUTH_MODE"] == "token"
        finally:
            run.kill()
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert len(family) > 5
    assert not alive(family)

    # The two ranks' checkpoint goes on in one process.
    steps = lines()[-1]["step"] + 1
    resumed = train(*options, f"run.steps={steps}")
    alone = train(*options, f"run.steps={steps}", "run.dir=alone")
    for ours, theirs in zip(resumed, alone, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() - {name for name in ours if name.startswith(("timing_s", "perf"))}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-2, abs=1e-4), (ours["step"], name)
    assert len(Path("run/samples/val_000000.jsonl").read_text().splitlines()) == 5


HEAP = """
import ctypes, torch

def loss(logp, advantages):
    end = ctypes.CDLL(None).sbrk
    end.restype = ctypes.c_void_p
    return -logp * advantages, {"in_main_heap": float(torch.empty(2**20).data_ptr() < end(0))}
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="no other heap is tuned")
@pytest.mark.parametrize("kind", ["local", "ray"])
def test_models_compute_in_the_heap_that_keeps_freed_memory(task, kind):
    Path("heap.py").write_text(HEAP)
    options = ["algorithm.loss=heap.py:loss", "run.steps=1", f"cluster.kind={kind}"]
    variables = os.environ | PATHS | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, ROOT / "apps/ppo.py", *task, *options], env=variables, check=True)
    assert lines()[0]["actor/in_main_heap"] == 1


def test_a_fault_in_the_data_is_named_while_the_workers_start_and_nothing_is_written(task):
    Path("bad.jsonl").write_text('{"other": 1}\n')
    command = [sys.executable, ROOT / "apps/ppo.py", *task, "cluster.kind=ray", "data.train=bad.jsonl"]
    run = subprocess.run(command, env=os.environ | PATHS, capture_output=True, text=True, check=False)
    assert "bad.jsonl, row 1" in run.stderr
    assert "Traceback" not in run.stderr
    assert run.returncode == 2
    assert not Path("run").exists()


def test_more_than_the_machine_has_is_refused(task):
    command = [sys.executable, ROOT / "apps/ppo.py", *task, "cluster.kind=ray", "cluster.workers=4096"]
    run = subprocess.run(command, env=os.environ | PATHS, capture_output=True, text=True, check=False)
    assert run.returncode == 2
    assert "cluster.workers: 4096 workers need 2048 CPUs, and the cluster has" in run.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.workers=2", "cluster.workers: this has no effect without cluster.kind=ray"),
        ("actor.sequence_parallel=2", "actor.sequence_parallel"),
        ("cluster.kind=ray cluster.workers=3 actor.shard_size=2", "actor.shard_size"),
        ("cluster.kind=ray cluster.critic_workers=1", "cluster.critic_workers: this has no effect"),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused(train, override, message):
    with pytest.raises(UserError, match=message):
        train(*override.split())


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        """Each node has 2 CPUs. The second sees `private` as an empty folder, and joins late."""
        private, notes = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("notes")
        for name, text in CODE.items():
            (private / name).parent.mkdir(exist_ok=True)
            (private / name).write_text(text)
        hiding = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && sleep 5 && exec "$@"', private]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=2"]
        start += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", "--disable-usage-stats"]
        start += ["--min-worker-port=0", "--max-worker-port=0"]
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            settings = {
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "NOTES": str(notes),
            }
            for name, value in (settings | PATHS | {"RAY_worker_niceness": "0"}).items():
                patch.setenv(name, value)
            head = ["--head", f"--port={address.split(':')[1]}", "--include-dashboard=false"]
            nodes = [
                subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
                for command in (
                    [*start, *head, f"--temp-dir={scratch}"],
                    [*hiding, *start, f"--address={address}"],
                )
            ]
            try:
                yield {"address": address, "private": private, "notes": notes, "start": start}
            finally:
                for node in nodes:
                    os.killpg(node.pid, signal.SIGKILL)
                    node.wait()

    @pytest.fixture
    def options(self, cluster):
        own = cluster["private"] / "own.py"
        return [f"reward.function={own}:vowels", f"algorithm.loss={own}:loss", "actor.lr=1e-3"]

    @pytest.fixture
    def on_ray(self, cluster):
        return ["cluster.kind=ray", f"cluster.address={cluster['address']}", "cluster.nodes=2"]

    def test_it_survives_a_sampler_s_death_and_a_rank_s_and_ends_as_one_process_does(
        self, train, cluster, options, on_ray, capfd
    ):
        options += ["run.steps=6", "run.save_every=2", "run.prompts_per_step=3"]
        (cluster["notes"] / "kill sampler").write_text(str(Path("run/samples/train_000001.jsonl").absolute()))
        (cluster["notes"] / "kill rank").write_text(str(Path("run/samples/train_000005.jsonl").absolute()))
        found = train(
            *options, *on_ray, "cluster.workers=2", "cluster.samplers=2", "actor.sequence_parallel=2"
        )
        printed = "".join(capfd.readouterr())
        assert "is being replaced" in printed
        assert "Restart 1 of 3" in printed
        assert "step_000004" in printed
        assert [line["step"] for line in found] == [1, 2, 3, 4, 5, 6]
        assert max(line["training/rollout_probs_diff_mean"] for line in found) < 1e-6

        alone = train(*options, "run.dir=alone")
        for name in ("critic/score/mean", "actor/grad_norm"):
            assert [line[name] for line in found] == pytest.approx([line[name] for line in alone], rel=1e-3)
        torch.testing.assert_close(weights("run"), weights("alone"), rtol=0, atol=2e-4)

    def test_overlapping_steps_run_the_user_s_code_on_both_nodes_and_restart_until_a_collective_hangs(
        self, train, cluster, options, on_ray, capfd
    ):
        """The rank dies while a slow group is in flight."""
        for name, step in (("slow reward", 1), ("kill rank", 2), ("hang rank", 5)):
            mark = Path(f"run/samples/train_{step:06}.jsonl")
            (cluster["notes"] / name).write_text(str(mark.absolute()))
        options += ["cluster.workers=2", "cluster.timeout=20", "cluster.max_restarts=1", "run.steps=20"]
        with pytest.raises(trainer.RankLost, match=r"(?s)longer than cluster.timeout \(20 s\).*is used up"):
            train(*options, *on_ray, "rollout.max_staleness=2", "run.save_every=0")
        assert "Restart 1 of 1" in capfd.readouterr().err
        assert len(lines()) == 5
        assert max(line["training/staleness/max"] for line in lines()) == 2
        assert 0 < sum(line["reward/copied/mean"] for line in lines()) < 5

    def test_ray_address_names_the_cluster_and_a_critic_and_a_reference_have_ranks_of_their_own(
        self, train, cluster, monkeypatch, roles
    ):
        options = ["algorithm.advantage=gae", "algorithm.kl_coef=0.1", "actor.lr=1e-3", "run.steps=2"]
        alone = train(*options, "run.dir=alone")
        monkeypatch.setenv("RAY_ADDRESS", cluster["address"])
        own = ["cluster.critic_workers=1", "cluster.reference_workers=1"]
        found = train(*options, "cluster.kind=ray", "cluster.nodes=2", *own)
        assert sorted(roles) == ["actor", "critic", "reference"]
        for name in ("actor/kl_loss", "actor/grad_norm", "critic/grad_norm"):
            assert [line[name] for line in found] == pytest.approx(
                [x[name] for x in alone], rel=1e-2, abs=1e-6
            )

    def test_two_ranks_learn_from_pairs_as_one_process_does(self, fit, on_ray):
        """The last step has one pair, so a rank has none."""
        rows = [{"prompt": "?" * size, "chosen": "a" * size, "rejected": "bc"} for size in range(1, 5)]
        options = ["run.prompts_per_step=3", "actor.lr=1e-3"]
        found = fit("dpo", rows, *options, *on_ray, "cluster.workers=2")
        alone = fit("dpo", rows, *options, "run.dir=alone")
        for name in ("actor/loss", "actor/grad_norm", "val-core/val/loss"):
            ours, theirs = ([line[name] for line in run if name in line] for run in (found, alone))
            assert len(ours) == 2
            assert ours == pytest.approx(theirs, rel=1e-3)

    @pytest.fixture
    def roles(self, monkeypatch):
        """The role of each worker that is started."""
        from treadle.trainer.cluster.ray_cluster import _Remote

        started, start = [], _Remote.__init__

        def noting(self, role, *rest):
            started.append(role)
            start(self, role, *rest)

        monkeypatch.setattr(_Remote, "__init__", noting)
        return started

    def test_a_checkpoint_folder_that_a_node_does_not_see_is_refused(self, train, cluster, on_ray):
        with pytest.raises(UserError, match=r"run.checkpoints: rank \d of the actor does not see"):
            train(
                *on_ray, "cluster.workers=2", "cluster.wait_minutes=0.2", f"run.dir={cluster['private']}/run"
            )

    @pytest.mark.parametrize(
        ("override", "message"),
        [
            ("cluster.nodes=3", r"cluster.nodes: \d of 3 nodes joined"),
            (
                "cluster.workers=9",
                "after cluster.wait_minutes, 9 workers need 4.5 CPUs, and the cluster has 4",
            ),
        ],
    )
    def test_the_wait_for_what_never_comes_is_bounded(self, train, on_ray, override, message):
        with pytest.raises(UserError, match=message):
            train(*on_ray, "cluster.wait_minutes=0.02", override)

    def test_each_worker_gets_npus_of_its_own_and_too_few_are_refused(self, ppo, task, cluster, on_ray):
        """A third node declares four NPUs. This test is last, since Ray is slow to miss that node."""
        import ray

        from treadle.trainer.cluster.ray_placement import reserve
        from treadle.trainer.cluster.ray_session import ray_session

        @ray.remote
        class Probe:
            async def devices(self):
                """As `Host.start` reports them, and as CANN would see them."""
                named = ray.get_runtime_context().get_accelerator_ids()
                return [name for names in named.values() for name in names], os.environ[VISIBLE_NPUS]

        async def devices(*overrides):
            config = trainer.load_config(ppo.Config, None, [*task, *on_ray, "cluster.nodes=3", *overrides])
            async with ray_session(config.cluster, print) as until, reserve(config, until, print) as places:
                probes = [
                    Probe.options(**place.options).remote() for role in places.values() for place in role
                ]
                return [await probe.devices.remote() for probe in probes]

        start = [*cluster["start"], f"--address={cluster['address']}", '--resources={"NPU": 4}']
        variables = os.environ | {VISIBLE_NPUS: "2,3,5,7"}
        node = subprocess.Popen(start, env=variables, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            server = ["cluster.samplers=1", "rollout.backend=vllm", "rollout.tensor_parallel=2"]
            named, visible = zip(*asyncio.run(devices("cluster.workers=2", *server)), strict=True)
            assert tuple(map(",".join, named)) == visible
            assert list(map(len, named)) == [1, 1, 2]
            assert sorted(name for names in named for name in names) == ["2", "3", "5", "7"]
            with pytest.raises(UserError, match=r"need 2.5 CPUs and 5 NPUs, and the cluster has .* 4 NPUs"):
                asyncio.run(devices("cluster.workers=5", "cluster.wait_minutes=0"))
        finally:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()


def test_an_address_at_which_nothing_answers_is_named(train):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cluster.address: nothing answered at {address}"):
            train("cluster.kind=ray", f"cluster.address={address}", "cluster.wait_minutes=0")
