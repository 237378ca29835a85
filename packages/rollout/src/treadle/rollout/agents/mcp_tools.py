"""The tools of an MCP server, through the official SDK."""

import asyncio
import contextlib
import functools
import importlib.util
import os
import shlex
from collections.abc import AsyncIterator, Mapping
from typing import Any

from treadle.protocol import UserError
from treadle.rollout.agents.tools import Tool, as_text
from treadle.rollout.sandbox import ToolFailure

_START_TIMEOUT = 120  # seconds


@contextlib.asynccontextmanager
async def mcp_tools(server: str) -> AsyncIterator[list[Tool]]:
    """`server` is a URL or a command line. All episodes share the connection."""
    if not importlib.util.find_spec("mcp"):
        raise UserError("agent.mcp: this needs `pip install treadle[mcp]`.")
    listed: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    # The SDK's client cancels the task that opened it when it fails, so it gets one of its own.
    holder: asyncio.Future[Any] = asyncio.create_task(_hold(server, listed))
    try:
        await asyncio.wait([holder, listed], timeout=_START_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        if not listed.done():
            error = holder.exception() if holder.done() else f"no answer in {_START_TIMEOUT} s"
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise UserError(f"agent.mcp: cannot list the tools of {server}: {error}")
        yield listed.result()
    finally:
        holder.cancel()
        await asyncio.gather(holder, return_exceptions=True)


async def _hold(server: str, listed: asyncio.Future[list[Tool]]) -> None:
    import mcp

    if server.startswith(("http://", "https://")):
        client = mcp.Client(server, keep_open_on_network_error=True)
    else:
        command, *args = shlex.split(server)
        client = mcp.Client(mcp.StdioServerParameters(command=command, args=args, env=dict(os.environ)))
    async with client:
        page = await client.list_tools()
        found = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            found += page.tools
        run = functools.partial(functools.partial, _call, client)
        listed.set_result([Tool(t.name, t.description or t.name, t.input_schema, run(t.name)) for t in found])
        await asyncio.Future()


async def _call(client: Any, name: str, arguments: dict[str, Any], _: Mapping[str, Any]) -> str:
    import mcp

    try:
        result = await client.call_tool(name, arguments)
    except Exception as error:
        if isinstance(error, mcp.MCPError) and error.code == mcp.types.INVALID_PARAMS:
            raise ValueError(str(error)) from None
        raise ToolFailure(f"the MCP server of {name} failed: {error!r}") from None
    parts = [part.text if part.type == "text" else f"[{part.type}]" for part in result.content]
    text = "\n".join(parts) if parts else as_text(result.structured_content or "")
    if result.is_error:
        raise RuntimeError(text)
    return text
