"""Posts JSON to somebody else's server, with bounded retries."""

import asyncio
import contextlib
import email.utils
import random
import time
from typing import Any, Self

import aiohttp

from treadle.protocol import UserError

_PASSING = {408, 409, 429, 500, 502, 503, 504, 529}
_LONGEST_WAIT = 120  # seconds


class RemoteFailure(Exception):
    """The server refused the request, or did not answer any try."""


class Remote:
    """Use it in `async with`. When the server says to slow down, every request waits."""

    def __init__(
        self, url: str, *, concurrency: int, timeout: float, retries: int = 3, key: str | None = None
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise UserError(f"The URL {url} must start with http:// or https://.")
        self._url, self._timeout, self._retries = url, timeout, retries
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._places = asyncio.Semaphore(concurrency)
        self._quiet_until = 0.0

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(self._timeout),
            connector=aiohttp.TCPConnector(limit=0),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, body: Any) -> Any:
        async with self._places:
            for attempt in range(self._retries + 1):
                while (left := self._quiet_until - time.monotonic()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(left)
                wait = min(2**attempt * random.uniform(0.25, 0.5), _LONGEST_WAIT)
                try:
                    async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                        if response.status == 200:
                            return await response.json(content_type=None)
                        problem = f"status {response.status}: {await response.text(errors='replace'):.300}"
                except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                    problem = f"{type(error).__name__}: {error}"
                else:
                    if response.status not in _PASSING:
                        break
                    if response.status == 429 or "Retry-After" in response.headers:
                        wait = min(_seconds(response.headers.get("Retry-After", ""), wait), _LONGEST_WAIT)
                        self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
                if attempt < self._retries:
                    await asyncio.sleep(wait)
        raise RemoteFailure(f"{self._url} failed on try {attempt + 1} with {problem}")


def _seconds(retry_after: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return default
