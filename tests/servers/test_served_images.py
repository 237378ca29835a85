"""The real servers on a tiny Qwen3-VL, with an engine's adapter merged into it."""

import asyncio

import pytest
import tiny_vision
import torch
from serving import started

from treadle.engines import Engine, ModelOptions, TrainOptions, models
from treadle.protocol import DataProto, Loss, Request, Sampling
from treadle.rollout import SamplerOptions, open_sampler

CPU = torch.device("cpu")
RESIZED = (True, True, False, True, False)  # the prompts that have the wide picture


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_server_sees_images_as_the_engine_does_and_follows_its_adapter(backend, tmp_path):
    options = SamplerOptions(**started(backend))
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 384}}  # which shrinks the wide picture
    model = ModelOptions(path=tiny_vision.folder(), dtype="float32", lora_rank=2, image_options=sizes)
    engine = Engine(model, TrainOptions(lr=0.05), merges=True, device=CPU)
    requests = [
        Request(tokens, Sampling(max_tokens=4, top_k=8), seed, images=images)
        for seed, (tokens, _, images) in enumerate(tiny_vision.prompts(models.ImageProcessor(model)))
    ]

    async def run():
        async with open_sampler(model, options, longest=256, device=CPU, logs=tmp_path) as sampler:
            for version in (1, 2):
                weights = engine.manifest(await sampler.inlet(near=True))
                await asyncio.gather(asyncio.to_thread(engine.send, weights), sampler.load(weights, version))
                pairs = list(
                    zip(requests, await asyncio.gather(*map(sampler.generate, requests)), strict=True)
                )
                fields = {
                    "tokens": [asked.tokens + given.tokens for asked, given in pairs],
                    "loss_mask": [
                        [False] * len(asked.tokens) + [True] * len(given.tokens) for asked, given in pairs
                    ],
                }
                batch = DataProto.from_lists(fields, {"images": [request.images for request in requests]})
                before = engine.infer(batch, ["logp"]).flat("logp")[batch.flat("loss_mask")]
                found = torch.tensor([logp for _, given in pairs for logp in given.logp])
                # A server may resize with torchvision, whose pixels round otherwise than Pillow's.
                limits = [
                    [1e-2 if wide else 2e-3] * len(given.logp)
                    for wide, (_, given) in zip(RESIZED, pairs, strict=True)
                ]
                assert ((found - before).abs() < torch.tensor([x for row in limits for x in row])).all(), (
                    found - before
                )
                assert (
                    engine.update(batch, Loss(lambda x: (x["logp"].sum(), {}), ("logp",)))["grad_norm"] > 0.1
                )

    asyncio.run(run())
