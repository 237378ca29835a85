"""Several workers or servers, with an untied head and with experts, which transformers fuses in memory."""

import pytest
from serving import assert_from, listening, serve, started, weights

from treadle.protocol import Request, Sampling


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize("size", ["tensor_parallel", "data_parallel"])
def test_new_weights_reach_every_worker(backend, size, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.rollout.servers.transports.BUCKET_BYTES", 6000)
    asked = [Request([5, 6 + i], Sampling(max_tokens=6, temperature=0.6, top_p=0.8), i) for i in range(8)]
    with serve(tmp_path, "qwen3_moe", **started(backend, **{size: 2})) as served:
        for seed, near in ((1, True), (0, False), (1, False)):
            model = served.use(weights(seed, "qwen3_moe"), near=near)
            for request, completion in zip(asked, served.generate(asked), strict=True):
                assert_from(model, request, completion)
        assert {address.ip for address in listening()} == {"127.0.0.1"}
