"""HTTP to one server."""

import json
import resource
from typing import Any

import aiohttp

from treadle.protocol import SamplerLost, UserError
from treadle.rollout.backends import KEY_VARIABLE


class Refused(RuntimeError):
    """The server answered that the request is at fault."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._key = key
        self._lost: str | None = None
        # Each running request holds a connection, and the usual soft limit is 1,024 files.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # servers close theirs after 5 s
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None)

    async def post(self, route: str, body: Any = None) -> Any:
        return await self._call("POST", route, body or {})

    async def close(self, reason: str) -> None:
        """Makes every call, running or later, raise `SamplerLost` with `reason`."""
        self._lost = self._lost or reason
        await self._session.close()

    async def _call(self, method: str, route: str, body: Any) -> Any:
        if self._lost:
            raise SamplerLost(self._lost)
        try:
            async with self._session.request(
                method, self.url + route, json=body, allow_redirects=False
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            # The error holds the request's headers, so it is not chained.
            cause = f"{type(error).__name__}: {error}"
            raise SamplerLost(self._lost or f"The server at {self.url} does not answer. {cause}") from None
        if response.status == 200:
            return json.loads(data) if response.content_type == "application/json" else None
        if response.status in (401, 403):
            raise UserError(f"rollout.urls: {self.url} wants a key. Put the right one in {KEY_VARIABLE}.")
        text = data.decode(errors="replace")
        text = (text.replace(self._key, "...") if self._key else text)[:1000]
        message = f"The server at {self.url} answered {route} with {response.status}: {text}"
        raise SamplerLost(message) if response.status >= 500 else Refused(response.status, message)
