"""The tools of a Model Context Protocol server, as functions for ``tools=``."""

import asyncio
import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any


class MCPTools(ExitStack):
    """Connect to an MCP server, and iterate over its tools: ``ChatEnv(rows, tools=MCPTools(...))``.

    The session lasts until ``close()``, the end of a ``with`` block or Python's exit. It has an
    event loop of its own, because a notebook's loop stands still during a rollout.

    Args:
        server: A command as a list, which is started and spoken to over stdio; an ``mcp.Client``
            that has not been entered; or what one takes, such as a URL.
    """

    def __init__(self, server: Any) -> None:
        try:
            import mcp
            from anyio.from_thread import start_blocking_portal
        except ImportError:
            raise ImportError("MCPTools needs mcp: pip install mcp.") from None
        if isinstance(server, list | tuple) and server:
            command = mcp.StdioServerParameters(
                command=str(server[0]), args=[*map(str, server[1:])]
            )
            # A notebook's sys.stderr may be no file, which a process cannot inherit.
            server = mcp.stdio_client(command, sys.__stderr__ or sys.stderr)
        elif isinstance(server, mcp.ClientSession) or (
            isinstance(server, str) and "://" not in server
        ):
            raise TypeError(
                f"MCPTools opens its own session, and cannot use {server!r:.80}. Pass a command "
                "as a list, such as ['python', 'server.py'], or a URL."
            )
        super().__init__()
        client = server if isinstance(server, mcp.Client) else mcp.Client(server)
        atexit.register(self.close)
        try:
            self._portal = self.enter_context(start_blocking_portal())
            self._client = self.enter_context(self._portal.wrap_async_context_manager(client))
            pages = [self._portal.call(client.list_tools)]
            while cursor := pages[-1].next_cursor:
                pages.append(self._portal.call(partial(client.list_tools, cursor=cursor)))
        except Exception as error:
            self.close()
            raise ConnectionError(
                "MCPTools could not list the server's tools. Check that the server runs by itself."
            ) from error
        self._listed = [tool for page in pages for tool in page.tools]

    def __exit__(self, *_: object) -> None:
        # Told of the block's exception, the session would wrap it in exception groups.
        super().__exit__(None, None, None)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        for tool in self._listed:
            body = {"name": tool.name, "description": tool.description or ""}
            schema = {"type": "function", "function": body | {"parameters": tool.input_schema}}
            function = partial(self._call, tool.name)
            vars(function).update(__name__=tool.name, tool_schema=schema)
            yield function

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        call = self._portal.start_task_soon(self._client.call_tool, name, arguments)
        result = await asyncio.wrap_future(call)
        parts = [getattr(part, "resource", part) for part in result.content]
        text = "\n".join(getattr(part, "text", "[content that is not text]") for part in parts)
        return f"Error: {text}" if result.is_error else text or result.structured_content or ""
