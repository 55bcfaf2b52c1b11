"""A stand-in for a subtensor node, whose encoding is not muster's own.

It speaks JSON-RPC in memory, in the types of a real runtime's metadata, which the SDK's source
distribution has recorded. So a wrong name, key, type or signature fails here as it would on the
chain. The rules behind it are the devnet's.
"""

import asyncio
import json
import subprocess
import sys
import tarfile
from collections import Counter, defaultdict
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

import bittensor_core
from bittensor._transport import rpc
from bittensor._transport.codec import RuntimeCodec, strip_option_opaque_metadata

from node.chain import storage
from node.chain.devnet import open_timelock
from node.chain.keys import verify
from node.chain.rpc import METAGRAPH, header_hash
from node.protocol.errors import Refused

CACHE = Path(__file__).parents[2] / ".pytest_cache" / "bittensor"
NOTHING = "0x" + "00" * 32
NEWER_ITEMS = "CommitBurnConfig", "SubnetEpochConsensus"
"""The recorded runtime lacks these, and so shows that muster does without them."""
_LOCK_TO_DRAND = bittensor_core.get_encrypted_commit_v2


@cache
def recording():
    """What the SDK's makers recorded from a node. pip downloads it once."""
    release = f"bittensor-{version('bittensor')}"
    if not (archive := CACHE / f"{release}.tar.gz").exists():
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", CACHE]
        subprocess.run(
            [*command, "--no-binary", "bittensor", release.replace("-", "==")], check=True
        )
    with tarfile.open(archive) as files:
        return json.load(files.extractfile(f"{release}/tests/fixtures/golden.json"))


@cache
def real_codec():
    network, metadata = recording()["network"], recording()["metadata"]["v15_hex"]
    return RuntimeCodec(
        strip_option_opaque_metadata(bytes.fromhex(metadata[2:])),
        spec_version=network["spec_version"],
        transaction_version=network["transaction_version"],
    )


class RpcError(Exception):
    """Its arguments are the code, the message and the data."""


class Socket:
    """One client's connection. The address `ws://NAME` says whose requests are counted."""

    def __init__(self, node, name):
        self.node, self.name, self.inbox = node, name, asyncio.Queue()

    async def send(self, text):
        request = json.loads(text)
        self.node.requests[self.name][request["method"]] += 1
        try:
            if self.node.limit and (seconds := await self.node.limit.delay("their one address")):
                raise too_many_requests(seconds)
            reply = {"result": self.node.answer(self, request["method"], request["params"])}
        except RpcError as error:
            reply = {"error": dict(zip(("code", "message", "data"), error.args, strict=False))}
        self.inbox.put_nowait(json.dumps({"id": request["id"], **reply}))

    def notify(self, subscription, result):
        params = {"subscription": subscription, "result": result}
        self.inbox.put_nowait(json.dumps({"params": params}))

    async def recv(self):
        if isinstance(message := await self.inbox.get(), Exception):
            raise message
        return message

    async def close(self):
        self.node.followers.pop(self, None)


class RuntimeNode:
    """Serves a simulation's `SharedChain` to every `ws://` address, with blocks of 12 seconds."""

    def __init__(self, shared, monkeypatch, folder):
        self.shared, self.ledger, self.codec = shared, shared.ledger, real_codec()
        self.requests, self.dials, self.followers = defaultdict(Counter), Counter(), {}
        self.limit = None
        self.refuse = lambda name, method: 0
        """Gives the seconds for which a request is told to wait."""
        self._headers, self._numbers, self._bodies, self._pool = [], {}, {}, []
        self._plain_weights, self._nonces = {}, Counter()
        self._items = {
            self._key(i): i for i in storage.settings_items(1) if i[1] not in NEWER_ITEMS
        }
        self._extend()
        self._seal, shared.seal = shared.seal, self.seal
        monkeypatch.setenv("BITTENSOR_RUNTIME_CACHE_DIR", str(folder / "runtime-cache"))
        monkeypatch.setattr(rpc, "_default_connect", self._accept)
        monkeypatch.setattr(bittensor_core, "get_encrypted_commit_v2", self._lock_and_remember)
        # The recording is of a localnet, whose blocks take a quarter of a second.
        constant = RuntimeCodec.constant
        monkeypatch.setattr(RuntimeCodec, "constant", lambda *names: 48 * constant(*names))

    async def _accept(self, url):
        self.dials[name := url.removeprefix("ws://")] += 1
        return Socket(self, name)

    def _lock_and_remember(self, **given):
        """Only drand could open the real timelock, so the weights are noted on their way in."""
        sealed, reveal_round = _LOCK_TO_DRAND(**given)
        self._plain_weights["0x" + sealed.hex()] = "0x" + open_timelock(**given)[0].hex()
        return sealed, reveal_round

    def _extend(self):
        while (number := len(self._headers)) <= self.ledger.head:
            header = {
                "parentHash": self._hash(number - 1) if number else NOTHING,
                "number": hex(number),
                "stateRoot": self.ledger.block_hash(number),
                "extrinsicsRoot": NOTHING,
                "digest": {"logs": []},
            }
            self._headers.append((header_hash(self.codec, header), header))
            self._numbers[self._hash(number)] = number

    def _hash(self, number):
        return self._headers[number][0]

    def seal(self):
        pool, self._pool = self._pool, []
        outcomes = [self._dispatch(extrinsic) for _, _, extrinsic in pool]
        self._seal()
        self._extend()
        block_hash = self._hash(self.ledger.head)
        self._bodies[block_hash] = [raw for _, raw, _ in pool], self._events(outcomes)
        for socket, raw, _ in pool:
            socket.notify(raw, {"inBlock": block_hash})
        for socket in self.followers:
            socket.notify("heads", self._headers[self.shared.final][1])

    def _dispatch(self, extrinsic):
        """Returns the name of the error, if the call fails."""
        call, sender = extrinsic["call"], extrinsic["address"]
        params = {argument["name"]: argument["value"] for argument in call["call_args"]}
        if "info" in params:
            params["info"] = {"fields": [params["info"]["fields"]]}
        if "commit" in params:
            params["commit"] = self._plain_weights[params["commit"]]
        self._nonces[sender] += 1
        named = [call["call_module"], call["call_function"], params]
        try:
            self.ledger.submit(sender, named, self.ledger.nonce(sender), "")
        except Refused as error:
            return str(error)

    def _events(self, outcomes):
        """System's ExtrinsicSuccess or ExtrinsicFailed for each, with no weight and no topics."""
        raw = self.codec.encode_compact(len(outcomes))
        for place, error in enumerate(outcomes):
            event = bytes([0, 1, 3, *error_indices()[error], 0, 0, 0]) if error else bytes(2)
            raw += b"\0" + place.to_bytes(4, "little") + event + bytes(5)
        return "0x" + raw.hex()

    def answer(self, socket, method, params):
        if seconds := self.refuse(socket.name, method):
            raise too_many_requests(seconds)
        network = recording()["network"]
        match method, params:
            case "state_getRuntimeVersion", _:
                versions = network["spec_version"], network["transaction_version"]
                return dict(zip(("specVersion", "transactionVersion"), versions, strict=True))
            case "state_call", ["Metadata_metadata_at_version", *_]:
                return recording()["metadata"]["v15_hex"]
            case "state_call", ["SubnetInfoRuntimeApi_get_metagraph", netuid, at]:
                return self._metagraph(int.from_bytes(bytes.fromhex(netuid), "little"), at)
            case "state_queryStorageAt", [keys, at]:
                return [{"block": at, "changes": self._stored(keys, at)}]
            case "state_getStorageAt", [key, at] if key == self._key(("System", "Events", [])):
                return self._bodies[at][1]
            case "chain_getBlock", [at]:
                return {"block": {"extrinsics": self._bodies[at][0]}}
            case "chain_getBlockHash", [number]:
                return self._hash(number) if number <= self.ledger.head else None
            case "chain_getFinalizedHead", []:
                return self._hash(self.shared.final)
            case "chain_getHeader", [at]:
                return self._headers[self._numbers[at]][1]
            case "chain_subscribeFinalizedHeads", []:
                self.followers[socket] = True
                socket.notify("heads", self._headers[self.shared.final][1])
                return "heads"
            case "account_nextIndex", [address]:
                return self._next_nonce(address)
            case "author_submitAndWatchExtrinsic", [raw]:
                self._pool.append((socket, raw, self._validated(raw)))
                return raw  # It serves as the id of its own subscription.
        raise RpcError(-32601, f"Method not found: {method}")

    def _next_nonce(self, address):
        return self._nonces[address] + sum(each["address"] == address for *_, each in self._pool)

    def _validated(self, raw):
        extrinsic = self.codec.decode_extrinsic(raw)
        sender, (period, phase) = extrinsic["address"], extrinsic["era"]
        born = self.ledger.head - (self.ledger.head - phase) % period
        data = bytes.fromhex(raw[2:])
        call = next(
            data[start:]
            for start in range(len(data))
            if blake2b(data[start:], digest_size=32).hexdigest()
            == extrinsic["call"]["call_hash"][2:]
        )
        payload = self.codec.signature_payload(
            call,
            era={"period": period, "current": born},
            nonce=extrinsic["nonce"],
            tip=0,
            tip_asset_id=None,
            genesis_hash=self._hash(0),
            era_block_hash=self._hash(born),
        )
        (signature,) = extrinsic["signature"].values()
        if not verify(sender, payload, bytes.fromhex(signature[2:])):
            raise RpcError(1010, "Invalid Transaction", "Transaction has a bad signature")
        if extrinsic["nonce"] < self._nonces[sender]:
            raise RpcError(1010, "Invalid Transaction", "Transaction is outdated")
        if extrinsic["nonce"] < self._next_nonce(sender):
            raise RpcError(1014, "Priority is too low: (1 vs 1)", "Too low to replace another")
        assert extrinsic["nonce"] == self._next_nonce(sender), "it would wait in the pool for ever"
        return extrinsic

    def _ledger_hash(self, at):
        if at and self._numbers[at] <= self.shared.final - 256:
            raise RpcError(4003, f"Client error: State already discarded for {at}")
        return at and self.ledger.block_hash(self._numbers[at])

    def _metagraph(self, netuid, at):
        kind = self.codec.runtime_api_map[METAGRAPH[0]][METAGRAPH[1]]["output"]
        if (graph := self.ledger.metagraph(netuid, self._ledger_hash(at))) is None:
            return "0x00"
        blank = self.codec.decode(kind, b"\1" + bytes(999), strict=False)
        columns = {name: values for name, values in graph.items() if isinstance(values, list)}
        assert columns.keys() <= blank.keys()
        return "0x" + self.codec.encode(kind, blank | columns).hex()

    def _key(self, item):
        return "0x" + self.codec.storage_key(self.codec.storage_entry(*item[:2]), item[2]).hex()

    def _item(self, key):
        for pallet, name in (("Commitments", "CommitmentOf"), ("SubtensorModule", "Weights")):
            if key.startswith(self._key((pallet, name, [1]))):
                entry, raw = self.codec.storage_entry(pallet, name), bytes.fromhex(key[2:])
                return pallet, name, [1, *self.codec.decode_storage_key_params(entry, raw, fixed=1)]
        return self._items[key]

    def _stored(self, keys, at):
        def encoded(item, value):
            if value is None or value == "":
                return None
            if item[1] == "CommitmentOf":
                value = {"deposit": 0, "block": value["block"], "info": value["info"]}
            kind = self.codec.storage_entry(*item[:2]).value_type
            return "0x" + self.codec.encode(kind, value).hex()

        items = list(map(self._item, keys))
        values = self.ledger.storage(items, self._ledger_hash(at))
        return list(zip(keys, map(encoded, items, values), strict=True))


@cache
def error_indices():
    """The name of each error of the two pallets that muster calls -> its pallet's index and own."""
    return {
        error.name: (pallet.index, error.index)
        for pallet in real_codec().metadata_ir().pallets
        if pallet.name in ("SubtensorModule", "Commitments")
        for error in pallet.errors
    }


def too_many_requests(seconds):
    return RpcError(-32005, "rate limit exceeded", {"retry_after": seconds})
