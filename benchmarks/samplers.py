"""Times the native sampler's abort, or a server's adapter and its weight updates."""

import argparse
import asyncio
import dataclasses
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import random_models
import torch

from treadle.engines import models
from treadle.protocol import Request, Sampling, Weights
from treadle.rollout import NativeSampler, Sampler, SamplerOptions, open_sampler

PROMPT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or tiny")
    parser.add_argument(
        "--rollout", type=json.loads, default={"backend": "native"}, help="the rollout keys, as JSON"
    )
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32, help="in each response")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.model == "tiny":
            args.model = folder
            random_models.save("tiny", Path(folder), torch.device("cpu"))
        if args.rollout["backend"] == "native":
            work = native_abort(args.model, args.requests, args.rounds)
        else:
            work = server(args.model, args.rollout, args.requests, args.tokens, args.rounds)
        print(json.dumps(asyncio.run(work), indent=1))


async def native_abort(path: str, count: int, rounds: int) -> dict[str, Any]:
    sampler = NativeSampler(models.ModelOptions(path=path), longest=256)
    steps: list[float] = []  # when each began
    step = sampler._step

    def counted(*args: Any) -> Any:
        steps.append(time.perf_counter())
        return step(*args)

    sampler._step = counted  # type: ignore[method-assign, assignment]
    prompts = random_models.token_rows(count, 8)
    decode, returns, later, idle = [], [], [], []
    for _ in range(rounds):
        steps.clear()
        requests = [Request(prompt, Sampling(max_tokens=200), seed) for seed, prompt in enumerate(prompts)]
        running = asyncio.gather(*map(sampler.generate, requests))
        while len(steps) < 4:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        start = time.perf_counter()
        await sampler.abort()
        await running
        returns.append(time.perf_counter() - start)
        await sampler.wake(cache=True)  # returns once the step under way has
        decode.append(steps[2] - steps[1])
        later.append(sum(began > start for began in steps))
        for _ in range(100):
            start = time.perf_counter()
            await sampler.abort()
            idle.append(time.perf_counter() - start)
    return {
        "decode_step_ms": 1e3 * statistics.median(decode),
        "slowest_return_of_all_requests_ms": 1e3 * max(returns),
        "most_steps_begun_after_abort": max(later),
        "slowest_idle_abort_ms": 1e3 * max(idle),
    }


async def server(path: str, keys: dict[str, Any], count: int, tokens: int, rounds: int) -> dict[str, Any]:
    """Starts one server, which sleeps around each update. The other transports reach it by its URL."""
    model, device = models.ModelOptions(path=path), models.default_device()
    options = dataclasses.replace(SamplerOptions(**keys), sleep=True)
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        where: dict[str, Any] = {"longest": PROMPT + max(tokens, 16), "device": device, "logs": Path(folder)}
        async with open_sampler(model, options, **where) as sampler:
            urls = tuple(replica.url for replica in sampler.replicas)  # type: ignore[attr-defined]
            figures |= await _overhead(sampler, options.backend, urls[0], count, tokens, rounds)
            plain = models.read_model(model, models.compute_dtype("auto", device)).requires_grad_(False)
            figures["ipc"] = await _update(sampler, plain.to(device))
            # NCCL needs the sender on a GPU that the server does not use; otherwise gloo carries the weights.
            figures["broadcast_by_nccl"] = torch.cuda.device_count() > options.devices
            if figures["broadcast_by_nccl"]:
                plain.to(options.devices)
            found = SamplerOptions(backend=options.backend, urls=urls, transport="broadcast")
            for way in (found, dataclasses.replace(found, transport="disk", weights_dir=Path(folder))):
                async with open_sampler(model, way, **where) as other:
                    figures[way.transport] = await _update(other, plain)
    worst = max(figures[way]["logp_error"] for way in ("ipc", "broadcast", "disk"))
    return figures | {"worst_logp_error": worst}


async def _update(sampler: Sampler, plain: Any) -> dict[str, float]:
    """Changes the weights twice, and times the second update, which finds the connections made."""
    for version in (1, 2):
        for value in plain.parameters():
            value += 0.3 * value.std() * torch.randn_like(value)
        await sampler.sleep()
        await sampler.wake(cache=False)
        start = time.perf_counter()
        shapes = {name: tuple(value.shape) for name, value in plain.named_parameters()}
        weights = Weights(shapes, await sampler.inlet(near=True))
        sending = asyncio.to_thread(weights.transport.send, plain.named_parameters())
        await asyncio.gather(sending, sampler.load(weights, version))
        seconds = time.perf_counter() - start
        await sampler.wake(cache=True)
    (prompt,) = random_models.token_rows(1, PROMPT)
    answer = await sampler.generate(Request(prompt, Sampling(max_tokens=16, temperature=0.6, top_p=0.8), 0))
    logits = plain(torch.tensor([prompt + answer.tokens], device=plain.device)).logits[0, PROMPT - 1 : -1]
    expected = (logits.float().cpu() / 0.6).log_softmax(-1)[range(len(logits)), answer.tokens]
    return {"seconds": seconds, "logp_error": (expected - torch.tensor(answer.logp)).abs().mean().item()}


async def _overhead(
    sampler: Sampler, backend: str, url: str, count: int, tokens: int, rounds: int
) -> dict[str, float]:
    """Both sides ask for the same greedy responses, with log-probs, and take turns at going first."""
    import aiohttp

    async def bare(prompt: list[int]) -> int:
        if backend == "vllm":
            settings = {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "detokenize": False}
            body: dict[str, Any] = {"token_ids": prompt, "sampling_params": settings}
            async with session.post(f"{url}/inference/v1/generate", json=body) as response:
                return len((await response.json())["choices"][0]["token_ids"])
        settings = {"max_new_tokens": tokens, "temperature": 0}
        body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True}
        async with session.post(f"{url}/generate", json=body) as response:
            return len((await response.json())["output_ids"])

    async def adapted(prompt: list[int]) -> int:
        return len(
            (await sampler.generate(Request(prompt, Sampling(max_tokens=tokens, temperature=0)))).tokens
        )

    prompts = random_models.token_rows(count, PROMPT)
    rates: dict[Any, list[float]] = {bare: [], adapted: []}
    costs: dict[Any, list[float]] = {bare: [], adapted: []}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for turn in range(rounds + 1):  # the first warms up
            for side in (bare, adapted) if turn % 2 else (adapted, bare):
                start, cpu = time.perf_counter(), time.thread_time()
                made = sum(await asyncio.gather(*map(side, prompts)))
                rates[side].append(made / (time.perf_counter() - start))
                costs[side].append(1e3 * (time.thread_time() - cpu) / count)
    rate, cost = ({side: statistics.median(table[side][1:]) for side in table} for table in (rates, costs))
    return {
        "bare_tokens_per_s": rate[bare],
        "adapter_tokens_per_s": rate[adapted],
        "adapter_overhead": rate[bare] / rate[adapted] - 1,
        "bare_cpu_ms_per_request": cost[bare],
        "adapter_cpu_ms_per_request": cost[adapted],
    }


if __name__ == "__main__":
    main()
