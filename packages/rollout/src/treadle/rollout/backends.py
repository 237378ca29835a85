"""Chooses a sampler's back end, and opens it."""

import contextlib
import dataclasses
import re
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from treadle.engines.models import ModelOptions
from treadle.protocol import UserError, on_compute_thread, option
from treadle.rollout.native import NativeOptions, NativeSampler
from treadle.rollout.sampler import Sampler

KEY_VARIABLE = "TREADLE_SERVER_KEY"

_SECRET = re.compile(r"(^|[-_])(key|token|secret|password)$", re.IGNORECASE)
_OF_STARTED_SERVERS = (
    *("python", "tensor_parallel", "data_parallel", "expert_parallel", "memory_share", "sleep"),
    *("server_options", "server_env"),
)
_OF_SERVERS = (*_OF_STARTED_SERVERS, "urls", "start_timeout", "transport", "weights_dir")


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(NativeOptions):
    """What generates, and how it is set up."""

    backend: Literal["native", "vllm", "sglang"] = option(..., "What generates.")
    python: str | None = option(
        None, "The Python that has vLLM or SGLang; null is treadle's own.", path=True, min_length=1
    )
    urls: tuple[str, ...] = option(
        (), f"Running servers to use, in place of starting one. {KEY_VARIABLE} holds their key, if any."
    )
    tensor_parallel: int = option(1, "The devices over which a server splits each layer.", ge=1)
    data_parallel: int = option(1, "The model's copies in a sampler, each on devices of its own.", ge=1)
    expert_parallel: int = option(1, "The devices over which a server spreads the experts.", ge=1)
    memory_share: float = option(0.5, "The share of each device's memory that a server takes.", gt=0, le=1)
    sleep: bool | None = option(
        None, "A server frees a device that it shares during training; null does except on the CPU."
    )
    server_options: dict[str, Any] = option(dict, "More flags for the server, such as enforce_eager: true.")
    server_env: dict[str, Any] = option(dict, "More environment variables for the server.")
    start_timeout: float = option(900.0, "The most seconds to wait until a server answers.", gt=0)
    transport: Literal["auto", "broadcast", "ipc", "disk"] = option(
        "auto", "How weights reach a server; auto is ipc to one that shares the device, else broadcast."
    )
    weights_dir: Path | None = option(
        None, "For the disk transport, a folder that the trainer and the servers share.", path=True
    )

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()  # a config joins this class to others
        if self.backend == "native":
            self._refuse("with rollout.backend=native", *_OF_SERVERS)
            return
        self._refuse(f"with rollout.backend={self.backend}", "cache_tokens")
        if self.external:
            self._refuse("with rollout.urls", "max_sequences", *_OF_STARTED_SERVERS)
            self._check_urls()
        if self.transport != "disk":
            self._refuse("without rollout.transport=disk", "weights_dir")
        elif not self.weights_dir:
            raise UserError("rollout.transport=disk needs rollout.weights_dir.")
        if self.backend == "vllm" and self.expert_parallel not in (1, self.devices):
            raise UserError(f"rollout.expert_parallel must be 1 or all of vLLM's devices, {self.devices}.")
        if self.backend == "sglang" and self.tensor_parallel % self.expert_parallel:
            raise UserError("rollout.expert_parallel must divide rollout.tensor_parallel for SGLang.")
        for key in ("server_options", "server_env"):
            for name in filter(_SECRET.search, getattr(self, key)):
                raise UserError(
                    f"rollout.{key}.{name} looks like a secret, and the config is saved. Export it instead: "
                    "a server inherits the environment. One that treadle starts needs no key of its own."
                )

    @property
    def devices(self) -> int:
        """How many one sampler takes."""
        return self.tensor_parallel * self.data_parallel

    @property
    def servers(self) -> int:
        """How many one sampler starts: one for each copy of the model, unless the copies share experts.

        vLLM's own data-parallel ranks listen on every address, and SGLang's refuse weights from tensors.
        """
        return 1 if self.expert_parallel > self.tensor_parallel else self.data_parallel

    @property
    def external(self) -> bool:
        """Whether others run it, so that it takes no device of ours."""
        return bool(self.urls)

    def lacks_weights(self, model: ModelOptions) -> bool:
        """Whether it opens without `model`'s. A server reads no adapter, and a running one may hold any."""
        return self.backend != "native" and (self.external or model.has_adapter)

    def sleeps(self, device: torch.device) -> bool:
        """Whether a sampler that shares `device` with engines gives up its memory while they compute."""
        if self.backend == "native" or self.external:
            return False
        return device.type != "cpu" if self.sleep is None else self.sleep

    def _refuse(self, reason: str, *names: str) -> None:
        for declared in dataclasses.fields(self):
            default = declared.default_factory() if callable(declared.default_factory) else declared.default
            if declared.name in names and getattr(self, declared.name) != default:
                raise UserError(f"rollout.{declared.name} has no effect {reason}. Leave it out.")

    def _check_urls(self) -> None:
        for url in self.urls:  # no message shows one, since it may hold a key
            if re.search(r"[@?#]", url):
                raise UserError(f"rollout.urls takes no user, query or key. Put a key in {KEY_VARIABLE}.")
            try:
                parts = urllib.parse.urlsplit(url)
                usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError:
                usable = False
            if not usable or parts.path.rstrip("/").endswith("/v1"):
                raise UserError("rollout.urls takes addresses such as http://host:8000, with no /v1.")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise UserError("rollout.urls names a server twice.")


@contextlib.asynccontextmanager
async def open_sampler(
    model: ModelOptions,
    options: SamplerOptions,
    *,
    longest: int | None,
    device: torch.device,
    logs: Path,
    devices: Sequence[str] | None = None,
    host: str = "127.0.0.1",
    routes: bool = False,
    tokenizer: Any = None,
) -> AsyncIterator[Sampler]:
    """A sampler for `model`. It has the model's weights, unless `options.lacks_weights`.

    Args:
        longest: the most tokens in a prompt and its response, if known.
        logs: a local folder for what servers print. It may not exist yet.
        devices: the ids of the accelerators to use; None for those that this process sees.
        host: this machine's address, as engines on other machines reach it.
        routes: whether requests may ask for `router_replay`, which a server must know when it starts.
        tokenizer: the model's, if it is loaded already.
    """
    if options.backend == "native":
        yield await on_compute_thread(
            NativeSampler, model, options, longest=longest, device=device, host=host, tokenizer=tokenizer
        )
        return
    from treadle.rollout.servers import open_servers  # the native sampler does without its HTTP client

    async with open_servers(
        model, options, longest=longest, device=device, logs=logs, devices=devices, host=host, routes=routes
    ) as sampler:
        yield sampler
