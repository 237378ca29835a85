"""Reserves the workers' devices, all or none, in one placement group."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from treadle.protocol import UserError
from treadle.trainer.config import RunConfig

_ACCELERATORS = ("GPU", "NPU")
_FEWEST_CPUS = 0.5


@dataclass(frozen=True)
class Place:
    node: str
    accelerator: str | None
    options: dict[str, Any]  # that put an actor there


@contextlib.asynccontextmanager
async def reserve(
    config: RunConfig, deadline: float | None, say: Callable[[str], None]
) -> AsyncIterator[dict[str, list[Place]]]:
    """The places of each role that has its own. Neighbouring ranks share a node as far as they can."""
    options = config.cluster
    devices = {role: [1] * count for role, count in options.own_workers.items()}
    if config.sampler and options.samplers:
        devices["sampler"] = [config.sampler.devices] * options.samplers
    sizes = [size for role in devices.values() for size in role]
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = next((name for name in _ACCELERATORS if any(name in node for node in nodes)), None)
    cpus = options.cpus or cpus_of_each(nodes, kind, sum(sizes))
    bundles = [{"CPU": cpus * size} | ({kind: size} if kind else {}) for size in sizes]

    def shortage() -> str:
        names = bundles[0].keys()
        asked = " and ".join(f"{sum(bundle[name] for bundle in bundles):g} {name}s" for name in names)
        total, free = ray.cluster_resources(), ray.available_resources()
        has = " and ".join(f"{total.get(name, 0):g} {name}s ({free.get(name, 0):g} free)" for name in names)
        return f"{len(sizes)} workers need {asked}, and the cluster has {has}"

    advice = "Lower it, or cluster.samplers or cluster.cpus."
    if deadline is None and any(sum(b[name] for b in bundles) > nodes[0][name] for name in bundles[0]):
        raise UserError(f"cluster.workers: {shortage()}. {advice}")
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        if not await asyncio.to_thread(group.wait, 5):
            say(f"Waiting for devices: {shortage()}.")
            while not await asyncio.to_thread(group.wait, 1):
                if time.monotonic() > (deadline or 0):
                    raise UserError(f"cluster.workers: after cluster.wait_minutes, {shortage()}. {advice}")
        node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
        free = sorted(range(len(sizes)), key=lambda index: (node_of[index], index))

        def take(size: int) -> Place:
            index = free.pop(next(at for at, index in enumerate(free) if sizes[index] == size))
            resources = dict(bundles[index])
            counts = {"num_cpus": resources.pop("CPU"), "num_gpus": resources.pop("GPU", 0)}
            strategy = PlacementGroupSchedulingStrategy(group, index)
            asked = counts | {"resources": resources, "scheduling_strategy": strategy}
            return Place(node_of[index], kind, asked)

        yield {role: list(map(take, role_sizes)) for role, role_sizes in devices.items()}
    finally:
        ray.util.remove_placement_group(group)


def cpus_of_each(nodes: Sequence[Mapping[str, float]], accelerator: str | None, devices: int) -> float:
    """An accelerator's share of its node, or else the most CPUs that each of `devices` workers can have."""
    if accelerator:
        share = min(node.get("CPU", 0) // node[accelerator] for node in nodes if accelerator in node)
        return share or _FEWEST_CPUS
    counts = [int(node.get("CPU", 0)) for node in nodes]
    fitting = (each for each in range(max(counts), 0, -1) if sum(n // each for n in counts) >= devices)
    return next(fitting, _FEWEST_CPUS)
