"""A devnet's invites. Its host makes one, and it registers the first hotkey that presents it."""

import hashlib
import secrets
import time
from pathlib import Path
from typing import Annotated

from aiohttp import web
from pydantic import Field

from node.chain.keys import is_address, verify
from node.devnet import bodies
from node.devnet.access import Access
from node.devnet.chain_state import ChainState
from node.devnet.tokens import HOST
from node.protocol.errors import Refused
from node.protocol.wire import Count, Hotkey, Model, canonical, parse
from node.store.files import write_bytes

MAKE, REDEEM = "/invites", "/invites/redeem"
_MAX_BODY_BYTES = 4 << 10


class Terms(Model):
    """What the host grants."""

    stake: Count
    """In rao."""
    seconds: Annotated[float, Field(gt=0)]


class Made(Model):
    secret: str = Field(repr=False)


class Redemption(Model):
    secret: str = Field(repr=False)
    hotkey: Hotkey
    signature: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]


class Welcome(Model):
    uid: Count
    namespace: Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]
    token: str = Field(repr=False)


class _Kept(Model):
    """An invite on disk. Its file is named by the secret's hash, and the secret is not kept."""

    stake: Count
    expires: float
    used_by: Hotkey | None = None


def namespace_of(uid: int, hotkey: str) -> str:
    return f"partner-{uid}-{hotkey[:10]}"


def redemption_message(secret: str) -> bytes:
    return f"muster/invite/{secret}".encode()


class InviteServer:
    """The two routes. A hotkey may repeat its own redemption, so a broken `join` can be rerun."""

    def __init__(self, folder: Path, chain_state: ChainState, access: Access) -> None:
        self._folder, self._chain_state, self._access = folder, chain_state, access

    def routes(self) -> list[web.RouteDef]:
        return [web.post(MAKE, self._make), web.post(REDEEM, self._redeem, name="redeem")]

    def _file(self, secret: str) -> Path:
        return self._folder / hashlib.sha256(secret.encode()).hexdigest()

    async def _make(self, request: web.Request) -> web.Response:
        if self._access.holder_of(request) != HOST:
            raise web.HTTPForbidden(text="inviting takes the token file in the devnet's folder")
        terms, secret = await bodies.parsed(request, Terms, _MAX_BODY_BYTES), secrets.token_hex(16)
        kept = _Kept(stake=terms.stake, expires=time.time() + terms.seconds)
        write_bytes(self._file(secret), canonical(kept))
        return web.json_response(body=canonical(Made(secret=secret)))

    async def _redeem(self, request: web.Request) -> web.Response:
        asked = await bodies.parsed(request, Redemption, _MAX_BODY_BYTES)
        hotkey, file = asked.hotkey, self._file(asked.secret)
        signed = redemption_message(asked.secret), bytes.fromhex(asked.signature)
        if not (file.exists() and is_address(hotkey) and verify(hotkey, *signed)):
            raise web.HTTPForbidden(text="this devnet did not make that invite")
        # Nothing is awaited from here on, so two hotkeys cannot both find the invite unused.
        kept = parse(_Kept, file.read_bytes())
        if kept.used_by not in (None, hotkey):
            raise web.HTTPForbidden(text=f"the invite was used by the hotkey {kept.used_by}")
        if self._access.has_withdrawn(hotkey):
            raise web.HTTPForbidden(text=f"the devnet's host has withdrawn the access of {hotkey}")
        if not kept.used_by:
            if time.time() > kept.expires:
                raise web.HTTPForbidden(text="the invite has expired")
            self._register(hotkey, kept.stake)
            write_bytes(file, canonical(kept.model_copy(update={"used_by": hotkey})))
        if not (seat := self._chain_state.seat_of(hotkey)):
            raise web.HTTPForbidden(text="the invite is used up, and its UID has gone to another")
        namespace = namespace_of(seat[0], hotkey)
        token = self._access.tokens.for_namespace(namespace)
        welcome = Welcome(uid=seat[0], namespace=namespace, token=token)
        return web.json_response(body=canonical(welcome))

    def _register(self, hotkey: str, stake: int) -> None:
        """A hotkey that has a UID keeps it, and loses no stake."""
        seat = self._chain_state.seat_of(hotkey)
        try:
            if not seat or seat[1] < stake:
                self._chain_state.register(hotkey, hotkey, stake)
        except Refused as error:
            raise web.HTTPForbidden(text=str(error)) from None
