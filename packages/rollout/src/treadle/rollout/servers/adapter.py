"""What differs between kinds of server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from treadle.protocol import Image, Sampling
from treadle.rollout.backends import SamplerOptions
from treadle.rollout.servers.client import Client
from treadle.rollout.servers.model import Outline


@dataclass(frozen=True)
class Launch:
    """What a server is started for."""

    model: Outline
    options: SamplerOptions
    dtype: str
    longest: int | None
    frees_memory: bool  # when it sleeps
    scratch: Path
    device_type: str
    routes: bool


class Command(NamedTuple):
    module: list[str]  # and its positional arguments
    defaults: dict[str, Any]  # flags that `rollout.server_options` may replace
    fixed: dict[str, Any]  # flags that it may not
    variables: dict[str, str]


class Capacity(NamedTuple):
    workers: int  # processes that take weights
    tokens: int  # in a prompt and its response


class Segment(NamedTuple):
    """What a server wrote before it stopped, for whatever reason."""

    tokens: list[int]
    logp: list[float]
    interrupted: bool
    routes: np.ndarray | None  # in the order of [tokens, layers, k], with a place for dense layers too


class Adapter(Protocol):
    package: ClassVar[str]
    tested_version: ClassVar[str]
    health_route: ClassVar[str]  # answers 200 while it serves, and generates nothing
    negates_flags: ClassVar[bool]  # whether --no-NAME turns a flag off

    def __init__(self, client: Client) -> None: ...

    @staticmethod
    def command(launch: Launch) -> Command: ...

    async def version(self) -> str: ...

    async def set_up(self, *, plugin: bool) -> Capacity:
        """Readies a server of a supported version. `plugin` says that weights go through the plug-in."""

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
        """At most `new` more tokens. Every setting is sent, since a default may come from the model.

        With `router_replay`, the routes leave out the first `routed` tokens, and the last new one.
        """

    async def abort(self, names: Collection[str] | None) -> None:
        """Asks for the named requests, or all, to end. One that has not yet arrived is missed."""

    async def reset_cache(self) -> bool:
        """Whether the server was idle enough to do so."""

    async def receive(self, order: str) -> None: ...

    async def read(self, folder: Path) -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self, *, cache: bool) -> None:
        """Takes back the memory of the weights, or else that of the cache."""
