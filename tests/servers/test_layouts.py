"""Several workers or servers, with an untied head and with experts, which transformers fuses in memory."""

import asyncio
import dataclasses

import numpy as np
import pytest
import tiny_models
import torch
from serving import assert_from, listening, serve, started, under_way, weights

from treadle.engines import Engine, ModelOptions
from treadle.protocol import DataProto, Request, Sampling

ROUTED = Sampling(max_tokens=4, top_k=5, router_replay=True)
STOPS = tuple(tiny_models.CHARACTERS[::2])
PROMPT = [5 + i * i % 23 for i in range(70)]  # fills two blocks of a prefix cache


def assert_routed_by(model, request, completion, part=slice(None)):
    """It compares the experts' logits, so that rounding may settle a near tie either way."""
    tokens = torch.tensor([[*request.tokens, *completion.tokens[:-1]]])
    logits = torch.stack(model(tokens, output_router_logits=True).router_logits, 1)
    assert completion.routes.shape == (*logits.shape[:2], 2)
    chosen = logits.gather(2, torch.tensor(completion.routes).long()).sort(descending=True).values
    torch.testing.assert_close(chosen[part], logits.topk(2).values[part], rtol=0, atol=1e-4)


def check_routes_of_cached_prompts_and_their_replay(served):
    model = served.use(weights(0, "qwen3_moe"))
    asked = [Request([*PROMPT, 6 + i], ROUTED, i) for i in range(4)]
    asked[3] = dataclasses.replace(asked[3], sampling=dataclasses.replace(ROUTED, stop=STOPS))
    given = served.generate(asked[:1]) + served.generate(asked[1:])
    pairs = list(zip(asked, given, strict=True))
    for request, completion in pairs:
        assert_routed_by(model, request, completion)
    fields = {
        "tokens": [request.tokens + completion.tokens for request, completion in pairs],
        "loss_mask": [[False] * len(asked[0].tokens) + [True] * len(each.tokens) for each in given],
        "routes": [np.pad(each.routes, ((0, 1), (0, 0), (0, 0))) for each in given],
    }
    batch, expected = DataProto.from_lists(fields), torch.tensor([x for each in given for x in each.logp])
    options = ModelOptions(path=tiny_models.folder("qwen3_moe"), dtype="float32")
    engine = Engine(options, replay=True, device=torch.device("cpu"))

    def error():
        return (engine.infer(batch, ["logp"]).flat("logp")[batch.flat("loss_mask")] - expected).abs().max()

    assert error() < 2e-4
    batch.set_flat("routes", batch.flat("routes").roll(1, 0))
    assert error() > 1e-2


def check_that_an_update_leaves_earlier_tokens_their_routes(served):
    old, new = served.use(weights(0, "qwen3_moe", ends=False)), weights(1, "qwen3_moe", ends=False)
    asked = [Request(PROMPT, dataclasses.replace(ROUTED, max_tokens=1900), seed) for seed in range(2)]

    async def run():
        tasks = await under_way(served, asked)
        await served.load(new)
        await under_way(served, [])
        await served.sampler.abort()
        return await asyncio.gather(*tasks)

    for request, completion in zip(asked, served.run(run()), strict=True):
        before = completion.versions.count(served.version - 1)
        assert 0 < before < len(completion.tokens)
        assert_routed_by(old, request, completion, slice(len(PROMPT) + before - 1))
        assert_routed_by(new, request, completion, slice(len(PROMPT) + before - 1, None))


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize("size", ["tensor_parallel", "data_parallel"])
def test_new_weights_reach_every_worker_and_routes_come_back(backend, size, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.rollout.servers.transports.BUCKET_BYTES", 6000)
    asked = [Request([5, 6 + i], Sampling(max_tokens=6, temperature=0.6, top_p=0.8), i) for i in range(8)]
    routes = size == "tensor_parallel"
    with serve(tmp_path, "qwen3_moe", routes, **started(backend, **{size: 2})) as served:
        for seed, near in ((1, True), (0, False), (1, False)):
            model = served.use(weights(seed, "qwen3_moe"), near=near)
            for request, completion in zip(asked, served.generate(asked), strict=True):
                assert_from(model, request, completion)
        if routes:
            check_routes_of_cached_prompts_and_their_replay(served)
            check_that_an_update_leaves_earlier_tokens_their_routes(served)
        assert {address.ip for address in listening()} == {"127.0.0.1"}
