"""Whom a devnet answers.

On loopback alone, anyone may read. Beyond it, every request needs a token. That goes by where the
devnet listens and not by where a request comes from, since a proxy or a container's port mapping
makes strangers look local. A token that the host has withdrawn is refused in both cases.
"""

import asyncio
import json
import re
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

from aiohttp import web
from pydantic import Field

from node.chain.keys import is_address
from node.devnet import bodies
from node.devnet.chain_state import ChainState
from node.devnet.tokens import HOST, Holder, Tokens
from node.protocol.wire import Model, canonical
from node.store.files import write_bytes

ACCESS = "/access"
SELF_CHECKED = ("redeem", "upload")
"""The names of the routes whose requests carry a secret of their own, in place of a token."""

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Names = tuple[Annotated[str, Field(pattern=r"^[\w.-]{1,50}$")], ...]


class Change(Model):
    """Each name is a hotkey or a Hub namespace. With none, the request only asks for the policy."""

    withdraw: Names = ()
    restore: Names = ()


class Policy(Model):
    is_open: bool
    """Whether reading takes no token."""
    withdrawn: tuple[str, ...]
    """Only the host is told."""


def _refusal(cause: str) -> web.HTTPUnauthorized:
    return web.HTTPUnauthorized(text=cause, headers={"X-Error-Message": cause})


class Access:
    """Checks each request's token, and keeps what has been withdrawn in a file."""

    def __init__(self, file: Path, tokens: Tokens, chain_state: ChainState) -> None:
        self.tokens, self._file, self._chain_state = tokens, file, chain_state
        self._is_open = False
        self._withdrawn: dict[str, list[str]] = (
            json.loads(file.read_bytes()) if file.exists() else {}
        )
        """For each withdrawn hotkey or namespace, the other names that its tokens may bear."""
        self._users: WeakKeyDictionary[asyncio.Transport, Holder] = WeakKeyDictionary()

    def listens_on(self, hosts: Iterable[str]) -> None:
        self._is_open = all(ip_address(host).is_loopback for host in hosts)

    def routes(self) -> list[web.RouteDef]:
        return [web.post(ACCESS, self._change)]

    def holder_of(self, request: web.Request) -> Holder | None:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return self.tokens.holder_of(token)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if holder := self.holder_of(request):
            self.admit(request, holder)
        elif not (self._is_open or request.match_info.route.name in SELF_CHECKED):
            raise _refusal("this devnet answers only those with credentials from its host")
        return await handler(request)

    def admit(self, request: web.Request, holder: Holder) -> None:
        """Raises if the holder is withdrawn. If that comes later, this connection is cut."""
        if self._is_withdrawn(holder):
            raise _refusal("the devnet's host has withdrawn these credentials")
        if request.transport:
            self._users[request.transport] = holder

    def has_withdrawn(self, hotkey: str) -> bool:
        return hotkey in self._names()

    def _is_withdrawn(self, holder: Holder) -> bool:
        """An invite's namespace ends in its hotkey's start. Other tokens may name none."""
        invited = re.fullmatch(r"partner-\d+-(\w{10})", holder.namespace)
        start = holder.hotkey_start or (invited and invited[1])
        return holder.namespace in self._withdrawn or any(
            name.startswith(start) if start else name == holder.namespace for name in self._names()
        )

    def _names(self) -> list[str]:
        return [each for name, others in self._withdrawn.items() for each in (name, *others)]

    async def _change(self, request: web.Request) -> web.Response:
        change = await bodies.parsed(request, Change, bodies.MAX_JSON_BYTES)
        is_host = self.holder_of(request) == HOST
        if change != Change():
            if not is_host:
                raise web.HTTPForbidden(text="changing access takes the devnet's own token")
            self._apply(change)
        policy = Policy(is_open=self._is_open, withdrawn=tuple(self._withdrawn) * is_host)
        return web.json_response(body=canonical(policy))

    def _apply(self, change: Change) -> None:
        for name in change.restore:
            self._withdrawn.pop(name, None)
        for name in change.withdraw:
            self._withdrawn.setdefault(name, self._other_names(name))
        write_bytes(self._file, canonical(self._withdrawn))
        # Nodes take calls only from those whose commitment they find on chain.
        self._chain_state.drop_commitments(self.has_withdrawn)
        for transport, holder in list(self._users.items()):
            if self._is_withdrawn(holder):
                with suppress(OSError):  # The client has hung up already.
                    transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def _other_names(self, name: str) -> list[str]:
        """The default namespace of a hotkey's UID, and the hotkeys that it was swapped from."""
        if not (is_address(name) and (seat := self._chain_state.seat_of(name))):
            return []
        return [f"uid-{seat[0]}", *self._chain_state.former_hotkeys(seat[0])]
