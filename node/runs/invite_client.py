"""Asking a devnet for an invite, presenting one, and withdrawing the access that one gave."""

from http import HTTPStatus

import aiohttp

from node.devnet.access import ACCESS, Change, Policy
from node.devnet.invites import MAKE, REDEEM, Made, Redemption, Terms, Welcome, redemption_message
from node.observe.secrecy import admit
from node.protocol.errors import NeedsOperator, Unavailable, printable
from node.protocol.wire import M, Model, Signer, canonical, parse

TIMEOUT_SECONDS = 30
_MAX_REPLY_BYTES = 1 << 20


async def make(devnet: str, token: str | None, terms: Terms) -> str:
    """Returns the new invite's secret."""
    remedy = "Set hub.token or MUSTER_HUB__TOKEN to what that file holds."
    return admit((await _post(devnet, MAKE, terms, Made, remedy, token)).secret)


async def redeem(devnet: str, secret: str, key: Signer) -> Welcome:
    signature = key.sign(redemption_message(secret)).hex()
    asked = Redemption(secret=secret, hotkey=key.hotkey, signature=signature)
    welcome = await _post(devnet, REDEEM, asked, Welcome, "Ask the run's owner for a new one.")
    admit(welcome.token)
    return welcome


async def change_access(devnet: str, token: str | None, change: Change) -> Policy:
    remedy = "Its host can do that with `muster devnet withdraw`."
    return await _post(devnet, ACCESS, change, Policy, remedy, token)


async def _post(
    devnet: str, route: str, body: Model, reply: type[M], remedy: str, token: str | None = None
) -> M:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with aiohttp.request(
            "POST",
            devnet.rstrip("/") + route,
            data=canonical(body),
            headers=headers,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS),
        ) as response:
            raw = b""
            while chunk := await response.content.read(_MAX_REPLY_BYTES - len(raw)):
                raw += chunk
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable(f"devnet {devnet}: {printable(error) or 'no answer in time'}") from None
    said = printable(raw.decode(errors="replace"))
    match response.status:
        case HTTPStatus.OK:
            return parse(reply, raw)
        case HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN:
            raise NeedsOperator(said, remedy)
        case HTTPStatus.NOT_FOUND | HTTPStatus.METHOD_NOT_ALLOWED:
            raise NeedsOperator(f"the devnet {devnet} does not know {route}", "Upgrade its muster.")
    raise Unavailable(f"devnet {devnet}: {response.status} {said}")
