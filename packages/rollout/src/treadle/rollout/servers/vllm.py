"""The adapter for vLLM."""

import base64
import io
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.protocol import Image, SamplerLost, Sampling, UserError
from treadle.rollout.servers.adapter import Adapter, Capacity, Command, Launch, Segment
from treadle.rollout.servers.client import Client
from treadle.rollout.servers.images import as_url, check_expanded, collapsed

_NOT_FINITE = -9999.0


class Vllm(Adapter):
    package = "vllm"
    tested_version = "0.33.0"
    health_route = "/health"
    negates_flags = True

    def __init__(self, client: Client) -> None:
        self._client = client
        self._holds_features = False  # of images, which new weights make stale
        self._data_parallel = False

    @staticmethod
    def command(launch: Launch) -> Command:
        model, options = launch.model, launch.options
        defaults: dict[str, Any] = {
            "dtype": launch.dtype,
            "max-model-len": launch.longest,
            "max-num-seqs": options.max_sequences,
            "generation-config": "vllm",
            "disable-uvicorn-access-log": True,
        }
        fixed = {
            "trust-remote-code": model.options.trust_remote_code,
            "hf-overrides": model.overrides or None,
            **({"mm-processor-kwargs": sizes} if (sizes := model.options.image_options) else {}),
            "tensor-parallel-size": options.tensor_parallel,
            "data-parallel-size": options.data_parallel // options.servers,
            "api-server-count": 1,  # each aborts only the requests that it took
            "enable-expert-parallel": options.expert_parallel > 1,
            "gpu-memory-utilization": options.memory_share,
            "enable-sleep-mode": launch.frees_memory,
            **({"enable-return-routed-experts": True} if launch.routes else {}),
            "enable-scale-out": True,
            "logprobs-mode": "processed_logprobs",
            "worker-extension-cls": "treadle_plugin.VllmWorker",
            **dict.fromkeys(["speculative-config", "spec-method", "spec-model"]),  # the plug-in refuses them
            "model": None,
            "uds": None,
        }
        variables = {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600",
        }
        if launch.device_type == "npu":  # its own layout of weights survives neither an update nor sleep
            defaults["additional-config"] = {"weight_nz_mode": 0}
            variables["VLLM_ASCEND_ENABLE_NZ"] = "0"  # the older name of that setting
        return Command(["vllm.entrypoints.cli.main", "serve", model.options.path], defaults, fixed, variables)

    async def version(self) -> str:
        return (await self._client.get("/version"))["version"]

    async def set_up(self, *, plugin: bool) -> Capacity:
        workers = (await self._client.get("/get_world_size"))["world_size"]
        of_one_copy = (await self._client.get("/get_world_size?include_dp=false"))["world_size"]
        self._data_parallel = workers > of_one_copy
        if self._data_parallel:  # an earlier run may have ended in the middle of an update
            await self._pause()
            await self._client.post("/resume")
        try:
            await self._on_workers("treadle_set_up")
        except SamplerLost as error:
            await self._client.get(self.health_route)
            raise UserError(
                f"rollout.urls: start {self._client.url} with "
                f"--worker-extension-cls treadle_plugin.VllmWorker, and without speculative decoding. {error}"
            ) from None
        return Capacity(workers, (await self._client.get("/v1/models"))["data"][0]["max_model_len"])

    async def generate(
        self,
        name: str,
        tokens: Sequence[int],
        new: int,
        sampling: Sampling,
        seed: int,
        stop_ids: list[int],
        images: Sequence[Image] = (),
        routed: int = 0,
    ) -> Segment:
        if sampling.temperature and not 0.01 <= sampling.temperature <= 2:
            raise UserError(f"vLLM takes a temperature of 0, or from 0.01 to 2, not {sampling.temperature}.")
        settings = {
            "max_tokens": new,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": seed,
            "logprobs": 0,
            "stop_token_ids": stop_ids,
            "stop": sampling.stop,
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
            "routed_experts_prompt_start": routed,
        }
        body = {"request_id": name, "token_ids": tokens, "sampling_params": settings}
        if images:
            parts = [{"type": "image_url", "url": as_url(image)} for image in images]
            body |= {"token_ids": collapsed(tokens, images), "content_parts": parts}
            self._holds_features = True
        answer = await self._client.post("/inference/v1/generate", body)
        (choice,) = answer["choices"]
        if images and choice["token_ids"]:
            check_expanded("vLLM", tokens, answer["usage"]["prompt_tokens"])
        logp = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        logp = [math.nan if value == _NOT_FINITE else value for value in logp]
        encoded = sampling.router_replay and choice.get("routed_experts")
        routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False) if encoded else None
        return Segment(choice["token_ids"], logp, choice["finish_reason"] == "abort", routes)

    async def abort(self, names: Collection[str] | None) -> None:
        ids = names and [f"generate-tokens-{name}" for name in names]
        await self._client.post("/abort_requests", {"request_ids": ids})

    async def reset_cache(self) -> bool:
        idle = (await self._client.post("/reset_prefix_cache"))["success"]
        if idle and self._holds_features:
            await self._client.post("/reset_encoder_cache")
        return idle

    async def receive(self, order: str) -> None:
        if self._data_parallel:
            await self._pause()
        await self._on_workers("treadle_load", order=order)
        if self._data_parallel:
            await self._client.post("/resume")

    async def read(self, folder: Path) -> None:
        await self._on_workers("reload_weights", weights_path=str(folder))

    async def sleep(self) -> None:
        await self._client.post("/sleep?level=1")  # keeps the weights in host memory

    async def wake(self, *, cache: bool) -> None:
        await self._client.post(f"/wake_up?tags={'kv_cache' if cache else 'weights'}")

    async def _pause(self) -> None:
        """Ranks that share experts go on stepping together for a while after their last request.

        One that began to load would wait for the rest to take the weights, and they for its next step.
        """
        await self._client.post("/pause?clear_cache=false")

    async def _on_workers(self, method: str, **kwargs: Any) -> None:
        await self._client.post("/collective_rpc", {"method": method, "kwargs": kwargs})
