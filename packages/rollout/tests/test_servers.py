import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import pretend_vllm
import psutil
import pytest
import tiny_models
import torch
import transformers
from aiohttp import web
from safetensors.torch import load_file

from treadle.engines.models import ModelOptions
from treadle.protocol import Request, SamplerLost, Sampling, UserError
from treadle.rollout import SamplerOptions, open_sampler
from treadle.rollout.servers import opening
from treadle.rollout.servers.model import Outline
from treadle.rollout.servers.plugin.treadle_plugin import VllmWorker
from treadle.rollout.servers.process import ServerProcess

LONG, SHORT = Sampling(max_tokens=100), Sampling(max_tokens=3)


def run(work):
    return asyncio.run(asyncio.wait_for(work, 120))


def opened(logs=Path(), routes=False, **options):
    model = ModelOptions(path=tiny_models.folder("glm4_moe") if routes else tiny_models.folder())
    options = SamplerOptions(**{"backend": "vllm"} | options)
    return open_sampler(model, options, longest=128, device=torch.device("cpu"), logs=logs, routes=routes)


async def only_open(*args, **options):
    async with opened(*args, **options):
        pass


@contextlib.asynccontextmanager
async def serving(*pretences):
    async with contextlib.AsyncExitStack() as stack:
        urls = []
        for pretence in pretences:
            runner = web.AppRunner(pretence.app, shutdown_timeout=0.01)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            urls.append(f"http://127.0.0.1:{runner.addresses[0][1]}")
        yield tuple(urls)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "native", "tensor_parallel": 2}, "rollout.tensor_parallel has no effect"),
        ({"backend": "native", "server_options": {"a": 1}}, "rollout.server_options has no effect"),
        ({"cache_tokens": 99}, "rollout.cache_tokens has no effect"),
        ({"urls": ("http://localhost:1",), "python": "p"}, "rollout.python has no effect with rollout.urls"),
        ({"weights_dir": Path("w")}, "rollout.weights_dir has no effect"),
        ({"transport": "disk"}, "needs rollout.weights_dir"),
        ({"tensor_parallel": 4, "expert_parallel": 2}, "rollout.expert_parallel"),
        ({"backend": "sglang", "expert_parallel": 2}, "rollout.expert_parallel"),
        ({"server_options": {"api_key": "hush"}}, "server_options.api_key looks like a secret"),
        ({"server_env": {"HF_TOKEN": "hush"}}, "server_env.HF_TOKEN looks like a secret"),
        ({"urls": ("http://me:hush@localhost",)}, "TREADLE_SERVER_KEY"),
        *(
            ({"urls": (url,)}, "such as")
            for url in ("localhost:1", "http://localhost:x", "http://localhost/v1")
        ),
        ({"urls": ("http://localhost:1", "http://localhost:1/")}, "twice"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(options, message):
    with pytest.raises(UserError, match=message) as caught:
        SamplerOptions(**{"backend": "vllm"} | options)
    assert "hush" not in str(caught.value)


def test_flags_reach_the_server_and_its_death_fails_requests_and_takes_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_SERVER_KEY", "hush")
    flags = {"enforce_eager": True, "enable-prefix-caching": False, "max_model_len": 64, "x": {"a": [1]}}
    sizes = {"tensor_parallel": 2, "data_parallel": 3, "expert_parallel": 6, "memory_share": 0.25}

    async def main():
        variables = pretend_vllm.install(tmp_path)
        async with opened(tmp_path, server_options=flags, server_env=variables, **sizes) as sampler:
            report = json.loads((tmp_path / "report.json").read_text())
            running = asyncio.create_task(sampler.generate(Request([5], LONG)))
            await sampler.generate(Request([5], SHORT))
            os.kill(report["pids"][0], signal.SIGKILL)
            with pytest.raises(SamplerLost):
                await running
        return report

    report = run(main())
    assert all(map(gone, report["pids"]))
    assert "hush" not in json.dumps(report)
    assert set(report["words"]) >= {
        *(
            "--tensor-parallel-size=2",
            "--data-parallel-size=3",
            "--enable-expert-parallel",
            "--api-server-count=1",
            "--host=127.0.0.1",
        ),
        *("--gpu-memory-utilization=0.25", "--enforce-eager", "--no-enable-prefix-caching"),
        *("--max-model-len=64", '--x={"a": [1]}'),
    }


@pytest.mark.parametrize(
    ("installed", "options", "message"),
    [
        (
            {"main": "print('ValueError: the cause' + 99 * '\\nmore'); exit('the end')"},
            {},
            "(?s)status 1.*the cause.*the end",
        ),
        ({"main": "import time; time.sleep(600)"}, {"start_timeout": 0.1}, "rollout.start_timeout"),
        ({"version": "0.9.1"}, {}, "this is vllm 0.9.1, and treadle supports 0.33.0"),
        ({}, {"backend": "sglang", "python": "/bin/false"}, "rollout.python: .* has no sglang"),
        ({}, {"transport": "disk", "weights_dir": Path(__file__) / "w"}, "rollout.weights_dir: cannot write"),
        ({}, {"python": "/no/python"}, "rollout.python: cannot run"),
        ({}, {"server_options": {"spec_method": "ngram"}}, "rollout.server_options.spec-method"),
        ({}, {"server_options": {"host": "example"}}, "rollout.server_options.host"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, installed, options, message):
    before = psutil.Process().children()
    with pytest.raises(UserError, match=message):
        run(only_open(tmp_path, server_env=pretend_vllm.install(tmp_path, **installed), **options))
    assert set(psutil.Process().children()) <= set(before)


def test_a_server_and_its_workers_end_when_the_pipe_from_their_owner_closes(tmp_path):
    """As it does when the owner is killed."""
    process = ServerProcess("test", tmp_path)

    async def main():
        process.start(["/bin/sh", "-c", "trap '' TERM; sleep 600 & echo $$ $!; wait"], {})
        await until(lambda: process.log.read_text().endswith("\n"))
        pids = [*map(int, process.log.read_text().split())]
        assert not any(map(gone, pids))
        process._process.stdin.close()
        await until(lambda: all(map(gone, pids)))
        assert not process.scratch.exists()
        await process.stop()

    run(main())


def test_a_port_is_held_until_the_server_stops(tmp_path):
    process = ServerProcess("test", tmp_path)
    with socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", process.port))
        run(process.stop())
        other.bind(("127.0.0.1", process.port))


@pytest.mark.parametrize(
    ("backend", "experts", "visible"),
    [("sglang", 2, ["4,5", "6,7,4"]), ("vllm", 1, ["4,5", "6,7,4"]), ("vllm", 4, ["4,5,6,7"])],
)
def test_each_server_gets_devices_of_its_own_and_sees_the_engines(backend, experts, visible):
    options = SamplerOptions(backend=backend, tensor_parallel=2, data_parallel=2, expert_parallel=experts)
    placed = opening._placements(options, torch.device("cuda"), "4567", "127.0.0.1")
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in placed] == visible
    with pytest.raises(UserError, match="is 4, and the devices here number 3"):
        opening._placements(options, torch.device("cuda"), "456", "127.0.0.1")


@pytest.mark.parametrize(
    ("pretence", "message"),
    [({"key": "k"}, "TREADLE_SERVER_KEY"), ({"version": "0.11.0"}, "0.11.0"), ({"raw": True}, "log-probs")],
)
def test_a_running_server_that_will_not_do_is_refused(pretence, message):
    async def main():
        async with serving(pretend_vllm.Pretence(**pretence)) as urls:
            await only_open(urls=urls)

    with pytest.raises(UserError, match=f"rollout.urls: .*{message}"):
        run(main())


@pytest.mark.parametrize(
    ("routes", "message"),
    [(None, "--enable-return-routed-experts"), ([[0, 1]], "do not fit"), ([[0, 0]] * 3, "do not report")],
)
def test_a_server_without_true_routes_is_refused_at_the_start(routes, message):
    async def main():
        async with serving(pretend_vllm.Pretence(routes=routes)) as urls:
            await only_open(urls=urls, routes=True)

    with pytest.raises(UserError, match=f"rollout.router_replay: .*{message}"):
        run(main())


def test_routes_leave_out_dense_layers_and_tokens_that_lack_them_are_not_kept():
    pretence = pretend_vllm.Pretence(routes=[[0, 0], [3, 1], [0, 2]])
    short, long = (Request([5, 6], Sampling(max_tokens=count, router_replay=True)) for count in (3, 100))

    async def main():
        async with serving(pretence) as urls, opened(urls=urls, routes=True) as sampler:
            running = asyncio.create_task(sampler.generate(long))
            await until(lambda: pretence.running)
            await sampler.abort()
            return await sampler.generate(short), await running

    whole, aborted = run(main())
    assert whole.routes.tolist() == [[[3, 1], [0, 2]]] * 4
    assert aborted.tokens == []


def test_a_later_version_is_reported_and_a_key_is_sent_but_never_shown(monkeypatch, caplog):
    monkeypatch.setenv("TREADLE_SERVER_KEY", "hush")

    async def main():
        async with serving(pretend_vllm.Pretence("hush", "0.34.1")) as urls, opened(urls=urls) as sampler:
            with pytest.raises(UserError, match=r"holds 200"):
                await sampler.generate(Request([5] * 150, LONG))
            await sampler.generate(Request([13], SHORT))

    with pytest.raises(UserError, match="400: no, Bearer") as caught:
        run(main())
    assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "0.34.1" in caplog.text


def test_a_pool_keeps_a_group_together_and_aborts_across_replicas_until_it_takes_effect():
    servers = pretend_vllm.Pretence(), pretend_vllm.Pretence()
    servers[1].missed, servers[1].busy = 3, 2
    requests = [Request([5 + i % 2], LONG, id=str(i), affinity="ab"[i % 2]) for i in (0, 1, 3, 5, 2)]

    async def main():
        async with serving(*servers) as urls, opened(urls=urls) as sampler:
            running = asyncio.gather(*map(sampler.generate, requests))
            await until(lambda: [len(server.running) for server in servers] == [2, 3])
            assert await sampler.abort("3") == ["3"]
            assert servers[1].resets == []
            assert sorted(await sampler.abort()) == ["0", "1", "2", "5"]
            return await running

    assert [(c.tokens, c.stop_reason) for c in run(main())] == [([5, 5], "aborted")] * 5
    assert [server.resets for server in servers] == [[True], [False, False, True]]


def test_an_abort_that_the_server_ignores_by_name_still_ends_that_request_alone(monkeypatch):
    monkeypatch.setattr("treadle.rollout.servers.sampler._ABORTS_BY_NAME", 2)
    server = pretend_vllm.Pretence()
    server.heeds_names = False

    async def main():
        async with serving(server) as urls, opened(urls=urls) as sampler:
            running = asyncio.gather(*(sampler.generate(Request([5], LONG, id=name)) for name in "ab"))
            await until(lambda: len(server.running) == 2)
            assert await sampler.abort("a") == ["a"]
            assert await sampler.abort() == ["b"]
            await running

    run(main())


def test_an_interrupted_request_goes_on_with_a_new_seed_and_stops_at_a_string_across_the_break():
    server = pretend_vllm.Pretence()

    async def main():
        async with serving(server) as urls, opened(urls=urls) as sampler:
            request = Request([7], Sampling(max_tokens=100, stop=("bbb",)), seed=1)
            running = asyncio.create_task(sampler.generate(request))
            for _ in range(2):
                await until(lambda: server.running)
                await sampler.sleep()
                await sampler.wake(cache=True)
            return await running

    completion = run(main())
    first, second = server.asked[-2:]
    assert (completion.tokens, completion.stop_reason) == ([5, 5, 5], "stop")
    assert (second["token_ids"], second["sampling_params"]["max_tokens"]) == ([7, 5, 5], 98)
    assert first["sampling_params"]["seed"] != second["sampling_params"]["seed"]


@pytest.mark.parametrize("copies", [1, 2])
def test_vllms_data_parallel_ranks_stand_still_while_they_load(copies):
    server = pretend_vllm.Pretence(copies=copies)

    async def main():
        async with serving(server) as urls, opened(urls=urls) as sampler:
            server.orders.clear()
            await sampler.replicas[0]._adapter.receive("order")

    run(main())
    assert server.orders == (["/pause", "/collective_rpc", "/resume"] if copies > 1 else ["/collective_rpc"])


@pytest.mark.parametrize("fault", ["hangs", "busy"])
def test_a_server_that_hangs_or_never_resets_its_cache_is_lost(monkeypatch, fault):
    server = pretend_vllm.Pretence()

    async def main():
        async with serving(server) as urls, opened(urls=urls) as sampler:
            monkeypatch.setattr(opening, "_PATIENCE", 0.01 if fault == "hangs" else 60)
            monkeypatch.setattr(opening, "_STRIKES", 1)
            monkeypatch.setattr("treadle.rollout.servers.sampler._RESET_SECONDS", 0)
            setattr(server, fault, sys.maxsize)
            await sampler.abort()

    with pytest.raises(SamplerLost, match={"hangs": "gave no answer", "busy": "too busy"}[fault]):
        run(main())


def test_a_server_is_still_watched_after_it_refuses_a_health_check(monkeypatch):
    server = pretend_vllm.Pretence()

    async def main():
        async with serving(server) as urls, opened(urls=urls) as sampler:
            monkeypatch.setattr(opening, "_STRIKES", 1)
            server.refusals = [429, 401]
            while server.refusals:  # noqa: ASYNC110
                await asyncio.sleep(0.3)
            monkeypatch.setattr(opening, "_PATIENCE", 0.01)
            server.hangs = True
            await sampler.abort()

    with pytest.raises(SamplerLost, match="gave no answer"):
        run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text"])
def test_weights_go_out_one_by_one_in_the_form_of_a_checkpoint(family):
    path = tiny_models.folder(family)
    outline, sent = Outline(ModelOptions(path=path)), {}
    for name, value in tiny_models.plain(path).named_parameters():
        sent |= outline.as_saved({name: value.detach()})
    torch.testing.assert_close(sent, load_file(f"{path}/model.safetensors"))
    assert outline.stop_ids == {tiny_models.EOS, tiny_models.END_OF_TURN}


def test_the_language_model_of_a_larger_one_goes_out_under_the_larger_ones_names(tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny_models.folder("qwen3_5_text")).to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    tensors = {name: value.detach() for name, value in tiny_models.plain(tmp_path).named_parameters()}
    saved = {
        name: value
        for name, value in load_file(tmp_path / "model.safetensors").items()
        if "visual" not in name
    }
    torch.testing.assert_close(Outline(ModelOptions(path=str(tmp_path))).as_saved(tensors), saved)


def test_the_plug_in_finds_each_rows_temperature_under_vllms_second_model_runner():
    """That runner needs a GPU, so this has only its shape."""

    class Second:
        speculative_config = None

        def __init__(self):
            self.model_runner = self.sampler = self.sampling_states = self.temperature = self
            self.gpu = torch.tensor([0.5, 0.0, 2.0])

        def sample(self, logits, requests, *_, return_logprobs):
            return logits.argmax(-1), logits.zero_()

    worker, logits = Second(), torch.randn(2, 9)
    VllmWorker.treadle_set_up(worker)
    ids, logp = worker.sample(logits.clone(), torch.tensor([2, 1]), None, return_logprobs=True)
    assert ids.tolist() == logits.argmax(-1).tolist()
    torch.testing.assert_close(logp, (logits / torch.tensor([[2.0], [1.0]])).log_softmax(-1))
