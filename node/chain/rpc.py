"""The link to a real subtensor node.

The SDK's transport does the encoding, the signing and the JSON-RPC. Its `Client` is left out: that
takes some thirty requests to set weights, caches nonces, and gives up on a write when any one
request is refused. These modules of the SDK are private, so its version is pinned, and
`tests/chain/test_runtime.py` runs this file against a real runtime's metadata.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from typing import Any, TypeVar

import bittensor_core
from bittensor._transport import errors, extrinsics
from bittensor._transport.codec import RuntimeCodec
from bittensor._transport.rpc import RpcSession
from bittensor._transport.runtime import RuntimeManager
from bittensor._transport.runtime_api import decode_runtime_api_result, encode_runtime_api_params
from bittensor._transport.storage import decode_storage_value
from bittensor.result import chain_error_from_substrate_request
from bittensor.settings import DEFAULT_ERA_PERIOD

from node.chain.link import Call, Header, Item
from node.chain.pacing import Pacer, Throttled
from node.chain.refusals import UPGRADE, refusal
from node.protocol.errors import NeedsOperator, Pruned, Unavailable, printable, redacted

T = TypeVar("T")
METAGRAPH = "SubnetInfoRuntimeApi", "get_metagraph"
_SUBSTRATE_RATE_LIMIT = -32999
_DENIED = re.compile(r"HTTP 40[1-5]|CERTIFICATE_VERIFY_FAILED")
_FOLLOWING_A_WRITE = ("chain_getBlock", "state_getStorageAt")


def _seconds_to_wait(error: errors.SubstrateRequestException) -> float:
    data = (error.payload or {}).get("error", {}).get("data")
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        if seconds := getattr(error, "retry_after", None):
            return float(seconds)
        return float(data.get("retry_after_ms") or data["retryAfterMs"]) / 1000
    return 0


@contextmanager
def _sorted_errors() -> Iterator[None]:
    """Turn what the node has said into muster's errors. A lost connection stays as it is."""
    try:
        yield
    except errors.StateDiscardedError as error:
        raise Pruned(f"the chain has pruned block {printable(error.block_hash)}") from None
    except errors.SubstrateRequestException as error:
        answer, told = (error.payload or {}).get("error"), printable(redacted(str(error)))
        limited = isinstance(answer, dict) and answer.get("code") == _SUBSTRATE_RATE_LIMIT
        if not answer and _DENIED.search(told):
            raise NeedsOperator(told, "Check network, and any key in its address.") from None
        if limited or isinstance(error, errors.RpcPolicyRejection):
            raise Throttled(told, _seconds_to_wait(error)) from None
        if answer or told.startswith("Extrinsic "):
            named = chain_error_from_substrate_request(error)
            raise refusal(named.name, named.message) from None
        raise


class _PacedSession(RpcSession):
    """Every request, the SDK's own too, goes through the pacer. `Connection` redials."""

    def __init__(self, url: str, pacer: Pacer) -> None:
        super().__init__(url, max_retries=1, response_timeout=2 * pacer.timeout)
        self._pacer = pacer

    async def paced(self, send: Callable[[], Awaitable[T]], patient: bool = False) -> T:
        async def attempt() -> T:
            with _sorted_errors():
                return await send()

        return await self._pacer.send(attempt, patient)

    async def request(self, method: str, params: list[Any] | None = None) -> Any:
        send = partial(super().request, method, params)
        return await self.paced(send, patient=method in _FOLLOWING_A_WRITE)


def header_hash(codec: RuntimeCodec, header: dict[str, Any]) -> str:
    """A node sends new headers without their hashes, and asking would take a request a block."""
    logs = header["digest"]["logs"]
    number, count = (codec.encode_compact(n).hex() for n in (int(header["number"], 16), len(logs)))
    parts = header["parentHash"], number, header["stateRoot"], header["extrinsicsRoot"], count
    encoded = bytes.fromhex("".join(part.removeprefix("0x") for part in (*parts, *logs)))
    return "0x" + blake2b(encoded, digest_size=32).hexdigest()


class RpcLink:
    """A `Link` over a node's WebSocket."""

    on_demand = False
    block_time: float
    _codec: RuntimeCodec

    def __init__(self, url: str, pacer: Pacer) -> None:
        self._session, self._timeout = _PacedSession(url, pacer), pacer.timeout
        self._runtimes = RuntimeManager(self._session)

    async def connect(self) -> "RpcLink":
        await self._session.paced(self._session.connect)
        self._codec = await self._runtimes.codec_at(None)
        if METAGRAPH[0] not in self._codec.runtime_api_map:
            raise NeedsOperator("this is not a subtensor node", "Check network.")
        self.block_time = self._codec.constant("Aura", "SlotDuration") / 1000
        return self

    async def close(self) -> None:
        await self._session.close()

    async def finalized(self) -> Header:
        block_hash = await self._session.request("chain_getFinalizedHead")
        header = await self._session.request("chain_getHeader", [block_hash])
        return Header(int(header["number"], 16), block_hash)

    async def headers(self) -> AsyncIterator[Header]:
        names = "chain_subscribeFinalizedHeads", "chain_unsubscribeFinalizedHeads"
        async for update in await self._session.subscribe(names[0], [], names[1]):
            header = update["result"]
            if number := int(header["number"], 16):
                yield Header(number - 1, header["parentHash"])
            yield Header(number, header_hash(self._codec, header))

    async def want(self, after: int) -> None:
        """A real chain makes its blocks unasked."""

    async def block_hash(self, block: int) -> str | None:
        found: str | None = await self._session.request("chain_getBlockHash", [block])
        return found

    async def _decoded(self, block_hash: str | None, decode: Callable[[RuntimeCodec], T]) -> T:
        """Asking for a block's runtime takes two requests, so the last one known is tried first."""
        try:
            return decode(self._codec)
        except ValueError:
            self._codec = await self._runtimes.codec_at(block_hash)
            return decode(self._codec)

    async def metagraph(self, netuid: int, block_hash: str) -> dict[str, Any] | None:
        arguments = encode_runtime_api_params(self._codec, *METAGRAPH, [netuid])
        raw = await self._session.request(
            "state_call", ["_".join(METAGRAPH), arguments, block_hash]
        )
        graph: dict[str, Any] | None = await self._decoded(
            block_hash, lambda codec: decode_runtime_api_result(codec, *METAGRAPH, _bytes(raw))
        )
        return graph

    async def storage(self, items: Sequence[Item], block_hash: str | None = None) -> list[Any]:
        if not block_hash:  # The settings are read like this, and an upgrade may have added some.
            self._codec = await self._runtimes.codec_at(None)
        keys = [self._key(item) for item in items]
        asked = [key for key in keys if key]
        reply = await self._session.request("state_queryStorageAt", [asked, block_hash])
        stored = {key: raw and _bytes(raw) for group in reply for key, raw in group["changes"]}

        def decode(codec: RuntimeCodec) -> list[Any]:
            return [
                key and decode_storage_value(codec, codec.storage_entry(*item[:2]), stored.get(key))
                for item, key in zip(items, keys, strict=True)
            ]

        return await self._decoded(block_hash, decode)

    def _key(self, item: Item) -> str | None:
        try:
            entry = self._codec.storage_entry(*item[:2])
        except errors.StorageFunctionNotFound:
            return None
        return "0x" + self._codec.storage_key(entry, item[2]).hex()

    def timelock(self, **weights_and_epoch: Any) -> tuple[bytes, int]:
        sealed, reveal_round = bittensor_core.get_encrypted_commit_v2(
            block_time=self.block_time, **weights_and_epoch
        )
        return sealed, reveal_round

    async def write(self, call: Call, pair: Any, recent: Header) -> None:
        codec = self._codec = await self._runtimes.codec_at(None)
        try:
            composed = codec.compose_call(*call)
        except (ValueError, KeyError) as error:
            raise NeedsOperator(f"cannot encode {call[1]}: {printable(error)}", UPGRADE) from None
        signed = await extrinsics.create_signed_extrinsic(
            codec,
            composed,
            pair,
            era={"period": DEFAULT_ERA_PERIOD, "current": recent.number},
            era_block_hash=str(recent.hash),
            genesis_hash=await self._runtimes.genesis_hash(),
            # The node counts the writes that wait in its pool, whoever has sent them.
            nonce=await self._session.request("account_nextIndex", [pair.ss58_address]),
        )
        await self._require_success(signed.data_hex, await self._included(signed.data_hex))

    async def _included(self, extrinsic: str) -> str:
        """Send a write, and return the hash of the block that takes it."""
        session = self._session
        names = "author_submitAndWatchExtrinsic", "author_unwatchExtrinsic"
        watch = await session.subscribe(names[0], [extrinsic], names[1])
        try:
            async with asyncio.timeout(self._timeout):
                async for update in watch:
                    with _sorted_errors():
                        landed = extrinsics.watch_status_block(
                            update["result"], wait_for_inclusion=True, wait_for_finalization=False
                        )
                    if landed:
                        return landed[0]
        except TimeoutError:
            raise Unavailable("no block has taken the write yet, though one still may") from None
        finally:
            # The node ends the watch by itself once the block is final, which saves a request.
            session._forget_subscription(watch.subscription_id)
        raise ConnectionError("the connection closed during a write, which may still land")

    async def _require_success(self, extrinsic: str, block_hash: str) -> None:
        """A call can fail inside its block, and only the block's events say so."""
        block = await self._session.request("chain_getBlock", [block_hash])
        place = block["block"]["extrinsics"].index(extrinsic)
        key = self._key(("System", "Events", []))
        raw = _bytes(await self._session.request("state_getStorageAt", [key, block_hash]))
        events = await self._decoded(
            block_hash, lambda c: decode_storage_value(c, c.storage_entry("System", "Events"), raw)
        )
        own = [event for event in events if event.get("extrinsic_idx") == place]
        outcome = extrinsics.resolve_outcome(own, self._codec)
        if not outcome["is_success"]:
            error = outcome["error_message"] or {}
            words = error.get("docs") or "the call failed"
            raise refusal(error.get("name"), words if isinstance(words, str) else " ".join(words))


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))
