"""Opening the right kind of link to an endpoint."""

from contextlib import AsyncExitStack

from bittensor.settings import resolve_endpoint

from node.chain.devnet import DevnetLink, DevnetSocket
from node.chain.link import Link
from node.chain.pacing import Pacer
from node.chain.rpc import RpcLink
from node.proxies import extend_to_websockets, proxy_note, spare_loopback


def route_note(endpoint: str) -> str:
    """Words for an error that name the proxy on the way, if any. A devnet is dialled directly."""
    return "" if endpoint.startswith("http") else proxy_note(resolve_endpoint(endpoint)[1])


async def dial(endpoint: str, pacer: Pacer, token: str | None = None) -> Link:
    """An `http` address is a devnet's, and gets the token. No other host is ever dialled."""
    link: Link
    async with AsyncExitStack() as unless_open:
        if endpoint.startswith("http"):
            socket = DevnetSocket(endpoint, pacer, token)
            unless_open.push_async_callback(socket.close)
            await socket.connect()
            link = DevnetLink(socket, *await socket.ask("follow"))
        else:
            extend_to_websockets()
            spare_loopback(url := resolve_endpoint(endpoint)[1])
            node = RpcLink(url, pacer)
            unless_open.push_async_callback(node.close)
            link = await node.connect()
        unless_open.pop_all()
    return link
