"""Starts or finds the servers, checks them, and watches them."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import re
import socket
import subprocess
import sys
import time
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import numpy as np
import torch

from treadle.engines import models
from treadle.protocol import SamplerLost, Sampling, UserError, on_compute_thread
from treadle.rollout.backends import KEY_VARIABLE, SamplerOptions
from treadle.rollout.pool import SamplerPool
from treadle.rollout.servers.adapter import Adapter, Capacity, Launch
from treadle.rollout.servers.client import Client, Refused
from treadle.rollout.servers.model import Outline
from treadle.rollout.servers.process import ServerProcess, arguments
from treadle.rollout.servers.sampler import ServerSampler
from treadle.rollout.servers.sglang import Sglang
from treadle.rollout.servers.transports import Depot
from treadle.rollout.servers.vllm import Vllm

logger = logging.getLogger(__name__)

_ADAPTERS: dict[str, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang}
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_PATIENCE = 20  # seconds for an answer on the health route
_STRIKES = 3  # failures of it in a row


@contextlib.asynccontextmanager
async def open_servers(
    model: models.ModelOptions,
    options: SamplerOptions,
    *,
    longest: int | None,
    device: torch.device,
    logs: Path,
    devices: Sequence[str] | None,
    host: str,
    routes: bool,
) -> AsyncIterator[SamplerPool]:
    """`open_sampler` for vLLM and SGLang."""
    kind, outline = _ADAPTERS[options.backend], await on_compute_thread(Outline, model)
    longest = min(filter(None, [longest, outline.context]), default=None)
    async with contextlib.AsyncExitStack() as stack:
        servers: list[tuple[Client, ServerProcess | None]] = [
            (Client(url, os.environ.get(KEY_VARIABLE, "").strip()), None) for url in options.urls
        ]
        if not options.external:
            python = options.python or sys.executable
            given = {name: str(value) for name, value in options.server_env.items()}
            version = await asyncio.to_thread(_installed_version, kind, python, given)
            _check_version(kind, version, "rollout.python")
            dtype = str(models.compute_dtype(model.dtype, device)).removeprefix("torch.")
            frees_memory = options.sleeps(device) and device.type != "cpu"
            for variables in _placements(options, device, devices, host):
                process = ServerProcess(kind.package, logs)
                stack.push_async_callback(process.stop)
                launch = Launch(
                    outline, options, dtype, longest, frees_memory, process.scratch, device.type, routes
                )
                _start(kind, process, python, launch, variables | given)
                servers.append((Client(f"http://127.0.0.1:{process.port}"), process))
        for client, _ in servers:
            stack.push_async_callback(client.close, "The sampler is closed.")

        deadline = time.monotonic() + options.start_timeout
        adapters = [kind(client) for client, _ in servers]
        capacities = [
            await _connect(adapter, *server, options, outline, deadline, routes)
            for adapter, server in zip(adapters, servers, strict=True)
        ]
        if options.external and options.transport != "disk" and _is_loopback(host):
            host = _address_towards(options.urls)
        depot = Depot(model, options, host, sum(capacity.workers for capacity in capacities))
        stack.callback(depot.close)
        samplers = []
        for (client, started), adapter, capacity in zip(servers, adapters, capacities, strict=True):
            samplers.append(ServerSampler(client, adapter, capacity, outline, depot, options.sleeps(device)))
            stack.push_async_callback(samplers[-1].close, "The sampler is closed.")
            stack.callback(asyncio.create_task(_watch(samplers[-1], client, kind, started)).cancel)
        yield SamplerPool(samplers)


def _installed_version(kind: type[Adapter], python: str, variables: dict[str, str]) -> str:
    script = f"import importlib.metadata as m; print(m.version({kind.package!r}))"
    try:
        result = subprocess.run(
            [python, "-c", script], env=os.environ | variables, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise UserError(f"rollout.python: cannot run {python}: {error.strerror}.") from None
    if result.returncode:
        raise UserError(
            f"rollout.python: {python} has no {kind.package}. Install {kind.package}=={kind.tested_version} "
            "in an environment of its own, and set this key to that environment's Python."
        )
    return result.stdout.strip()


def _check_version(kind: type[Adapter], version: str, where: str) -> None:
    found, tested = ([*map(int, re.findall(r"\d+", text)[:3])] for text in (version, kind.tested_version))
    message = f"{where}: this is {kind.package} {version}, and treadle supports {kind.tested_version}."
    if found < tested:
        raise UserError(message)
    if found > tested:
        logger.warning("%s Later versions are untested.", message)


def _placements(
    options: SamplerOptions, device: torch.device, ids: Sequence[str] | None, host: str
) -> list[dict[str, str]]:
    """For each server to start, the variables that give it its devices and network."""
    network = {"GLOO_SOCKET_IFNAME": "lo"}
    if _is_loopback(host):  # else NCCL must reach engines on other machines
        network["NCCL_SOCKET_IFNAME"] = "lo"
    if device.type == "cpu":
        return [network] * options.servers
    variable = _VISIBLE[device.type]
    if ids is None:
        numbers = map(str, range(torch.get_device_module(device).device_count()))
        ids = os.environ[variable].split(",") if variable in os.environ else list(numbers)
    if len(ids) < options.devices:
        raise UserError(
            f"rollout.tensor_parallel times rollout.data_parallel is {options.devices}, "
            f"and the devices here number {len(ids)}."
        )
    if device.type == "npu":  # its runtime finds no device in a list that is out of order
        ids = sorted(ids, key=int)
    each = options.devices // options.servers
    visible = [list(ids[first : first + each]) for first in range(0, options.devices, each)]
    # A server computes on its first GPUs, and CUDA IPC needs it to see the engine's.
    if device.type == "cuda":
        for own in visible[1:]:
            own.append(ids[0])
    return [network | {variable: ",".join(own)} for own in visible]


def _start(
    kind: type[Adapter], process: ServerProcess, python: str, launch: Launch, given: dict[str, str]
) -> None:
    module, defaults, fixed, variables = kind.command(launch)
    fixed |= {"host": "127.0.0.1", "port": process.port, "config": None}
    own = {name.lstrip("-").replace("_", "-"): value for name, value in launch.options.server_options.items()}
    if taken := sorted(own.keys() & fixed.keys()):
        raise UserError(
            f"rollout.server_options.{taken[0]}: treadle decides this flag, from its own keys where it has "
            "them. Leave it out."
        )
    if kind.negates_flags:
        own |= {f"no-{name}": True for name, value in own.items() if value is False}
    # The fixed flags come last, and so also win over an abbreviation.
    command = [python, "-m", *module, *arguments(defaults | own | fixed)]
    process.start(command, variables | given)
    logger.info("Starting %s, which logs to %s", kind.package, process.log)


async def _connect(
    adapter: Adapter,
    client: Client,
    process: ServerProcess | None,
    options: SamplerOptions,
    model: Outline,
    deadline: float,
    routes: bool,
) -> Capacity:
    where = f"rollout.backend: {adapter.package}" if process else f"rollout.urls: {client.url}"
    try:
        while (fault := await _health(client, type(adapter))) and not _ended(process):
            if time.monotonic() > deadline:
                raise SamplerLost(f"It is not ready after rollout.start_timeout. {fault}")
            await asyncio.sleep(0.25)
        if ended := _ended(process):
            raise SamplerLost(ended)
        async with asyncio.timeout(options.start_timeout):
            _check_version(type(adapter), await adapter.version(), where)
            capacity = await adapter.set_up(plugin=options.transport != "disk")
            await _check_log_probs(adapter, model.vocabulary, where)
            if routes:
                await _check_routes(adapter, model)
    except (SamplerLost, TimeoutError) as error:
        log = f"\n{process.end_of_log()}" if process else ""
        raise UserError(f"{where} did not start. {str(error) or 'It does not generate.'}{log}") from None
    except (Refused, LookupError, TypeError) as error:
        raise UserError(
            f"{where} is not {adapter.package} {adapter.tested_version} with the flags that "
            f"docs/servers.md lists. {error}"
        ) from None
    return capacity


async def _check_log_probs(adapter: Adapter, vocabulary: int, where: str) -> None:
    """Warmth makes the likeliest token less likely, unless log-probs are raw, or taken after top-k."""
    cold, warm = [
        (await adapter.generate(os.urandom(16).hex(), [0], 1, sampling, 0, [])).logp[0]
        for sampling in (Sampling(temperature=0), Sampling(temperature=2, top_k=1))
    ]
    # An earlier run may have left weights that tell nothing: flat, certain or not finite.
    if 0.01 - math.log(vocabulary) < cold < 0 and warm >= cold:
        raise UserError(
            f"{where} does not take log-probs after temperature and before top-k, as training does. "
            "Start it with the flags that docs/servers.md lists."
        )


async def _check_routes(adapter: Adapter, model: Outline) -> None:
    """SGLang gives zeros where a kernel chooses the experts by itself. A router never takes one twice."""
    segment = await adapter.generate(os.urandom(16).hex(), [0], 1, Sampling(router_replay=True), 0, [])
    chosen = np.sort(model.routes(segment.routes, 1))
    if math.isfinite(segment.logp[0]) and not np.diff(chosen).all():
        raise UserError(
            f"rollout.router_replay: the kernels that {adapter.package} uses for these experts do not report "
            "their routes. Start it with others, such as SGLang's --moe-runner-backend triton."
        )


async def _watch(
    sampler: ServerSampler, client: Client, kind: type[Adapter], process: ServerProcess | None
) -> None:
    """Fails the requests of a server that has died or hangs, whose connections may well stay open."""
    strikes = 0
    while strikes < _STRIKES:
        await asyncio.sleep(1)
        if fault := _ended(process):
            break
        try:
            fault = await _health(client, kind)
        except (Refused, UserError):  # a refusal, such as a proxy's rate limit, is an answer too
            fault = None
        strikes = strikes + 1 if fault else 0
    await sampler.close(
        f"The server at {client.url} is lost. {fault}" + (f" See {process.log}" if process else "")
    )


async def _health(client: Client, kind: type[Adapter]) -> str | None:
    """What is wrong, if anything."""
    try:
        async with asyncio.timeout(_PATIENCE):
            await client.get(kind.health_route)
    except TimeoutError:
        return f"It gave no answer in {_PATIENCE} seconds."
    except SamplerLost as error:
        return str(error)
    return None


def _ended(process: ServerProcess | None) -> str | None:
    return f"It ended with status {process.status}." if process and process.status is not None else None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0]).is_loopback


def _address_towards(urls: Sequence[str]) -> str:
    """This machine's address as the servers reach it, which is loopback if all of them are here."""
    addresses = []
    for url in urls:
        family, kind, _, _, address = socket.getaddrinfo(
            urllib.parse.urlsplit(url).hostname, 80, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # sends nothing
            addresses.append(route.getsockname()[0])
    return min(addresses, key=_is_loopback)
