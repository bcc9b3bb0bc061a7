"""A small MCP server, which the tests start and speak to over stdio."""

import asyncio
import os

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int | None = None) -> int:
    """Add two numbers."""
    return a + (b or 0)


@server.tool()
def refuse(city: str) -> str:
    raise ToolError(f"no such city as {city}")


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def crash() -> str:
    os._exit(1)


server.run()
