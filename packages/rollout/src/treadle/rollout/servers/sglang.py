"""The adapter for SGLang."""

import asyncio
import base64
import contextlib
import math
import os
import pickle
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from treadle.protocol import Image, Sampling, UserError
from treadle.rollout.servers.adapter import Adapter, Capacity, Command, Launch, Segment
from treadle.rollout.servers.client import Client, Refused
from treadle.rollout.servers.images import as_url, check_expanded, collapsed

_LOADER = "treadle_plugin.load_into_sglang"
_UNUSED_CONTEXT = 6  # SGLang refuses a prompt that comes this close to its context length


class Sglang(Adapter):
    package = "sglang"
    tested_version = "0.5.23"
    health_route = "/ready"
    negates_flags = False

    def __init__(self, client: Client) -> None:
        self._client = client
        self._workers = 1

    @staticmethod
    def command(launch: Launch) -> Command:
        model, options = launch.model, launch.options
        defaults = {
            "dtype": launch.dtype,
            "context-length": launch.longest and launch.longest + _UNUSED_CONTEXT,
            "max-running-requests": options.max_sequences,
            "sampling-defaults": "openai",
            "skip-server-warmup": True,
            "sleep-on-idle": True,
            "log-level-http": "warning",
        }
        fixed = {
            "model-path": model.options.path,
            "trust-remote-code": model.options.trust_remote_code,
            "json-model-override-args": model.overrides or None,
            **({"mm-process-config": {"image": sizes}} if (sizes := model.options.image_options) else {}),
            "tensor-parallel-size": options.tensor_parallel,
            "expert-parallel-size": options.expert_parallel,
            "mem-fraction-static": options.memory_share,
            "enable-memory-saver": launch.frees_memory,
            "enable-weights-cpu-backup": launch.frees_memory,
            **({"enable-return-routed-experts": True} if launch.routes else {}),
            "custom-weight-loader": _LOADER,
            "speculative-algorithm": None,
            **dict.fromkeys(["model", "tp-size", "ep-size", "dp-size", "data-parallel-size"]),
        }
        variables = {
            # NCCL fails between ranks that differ in this. SGLang would set 0, and NCCL's default is -2.
            "NCCL_CUMEM_ENABLE": os.environ.get("NCCL_CUMEM_ENABLE", "-2"),
            "SGLANG_HOST_IP": "127.0.0.1",
            # Its ranks would otherwise meet on a port of every address.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{launch.scratch}/ranks",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # by the part that is never used
            "SGLANG_VLM_CACHE_SIZE_MB": "0",  # new weights would not empty this cache of images' features
            "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
        }
        return Command(["sglang.launch_server"], defaults, fixed, variables)

    async def version(self) -> str:
        return (await self._client.get("/server_info"))["version"]

    async def set_up(self, *, plugin: bool) -> Capacity:
        info = await self._client.get("/server_info")
        if plugin and (_LOADER not in (info["custom_weight_loader"] or ()) or info["dp_size"] > 1):
            raise UserError(
                f"rollout.urls: start {self._client.url} with --custom-weight-loader {_LOADER} and without "
                "--dp-size, or set rollout.transport=disk."
            )
        if info["speculative_algorithm"]:  # its draft model would wait for a second copy of each update
            raise UserError("rollout: start SGLang without speculative decoding.")
        with contextlib.suppress(Refused):  # an earlier run may have ended in the middle of an update
            await self._client.post("/end_weight_update")
        self._workers = info["tp_size"] * info["pp_size"]
        return Capacity(self._workers, info["max_req_input_len"])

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
        settings = {
            "max_new_tokens": new,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "sampling_seed": seed,
            "stop_token_ids": stop_ids,
            "stop": sampling.stop,
            "skip_special_tokens": False,
        }
        if sampling.top_k == 1:  # SGLang would call this greedy, and leave temperature out of the log-prob
            settings |= {"top_k": 2, "top_p": 1e-6}
        body = {"rid": name, "input_ids": tokens, "sampling_params": settings, "return_logprob": True}
        if sampling.router_replay:
            body |= {"return_routed_experts": True, "routed_experts_start_len": routed}
        if images:
            body |= {"input_ids": collapsed(tokens, images), "image_data": [*map(as_url, images)]}
        meta = (await self._client.post("/generate", body))["meta_info"]
        entries = meta.get("output_token_logprobs") or ()
        if images and entries:
            check_expanded("SGLang", tokens, meta["prompt_tokens"])
        interrupted = meta["finish_reason"]["type"] == "abort"
        logp = [math.nan if entry[0] is None else entry[0] for entry in entries]
        encoded = meta.get("routed_experts")
        routes = np.frombuffer(base64.b64decode(encoded), np.int32) if encoded else None
        return Segment([entry[1] for entry in entries], logp, interrupted, routes)

    async def abort(self, names: Collection[str] | None) -> None:
        bodies = [{"abort_all": True}] if names is None else [{"rid": name} for name in names]
        await asyncio.gather(*(self._client.post("/abort_request", body) for body in bodies))

    async def reset_cache(self) -> bool:
        try:
            await self._client.post("/flush_cache")
        except Refused as refusal:
            if refusal.status != 400:
                raise
            return False
        return True

    async def receive(self, order: str) -> None:
        named = base64.b64encode(pickle.dumps([(order, torch.empty(0))])).decode()
        body = {"serialized_named_tensors": [named] * self._workers, "load_format": _LOADER}
        await self._client.post("/begin_weight_update")
        await self._client.post("/update_weights_from_tensor", body | {"flush_cache": False})
        await self._client.post("/end_weight_update")

    async def read(self, folder: Path) -> None:
        body = {"model_path": str(folder), "load_format": "safetensors", "flush_cache": False}
        await self._client.post("/update_weights_from_disk", body)

    async def sleep(self) -> None:
        await self._client.post("/release_memory_occupation", {"tags": ["kv_cache", "weights"]})

    async def wake(self, *, cache: bool) -> None:
        await self._client.post("/resume_memory_occupation", {"tags": ["kv_cache" if cache else "weights"]})
