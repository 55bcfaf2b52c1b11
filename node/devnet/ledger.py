"""The devnet's chain state, with Subtensor's storage names and limits."""

import json
import re
import sqlite3
from copy import deepcopy
from pathlib import Path
from typing import Any

from node.chain.devnet import call_message
from node.protocol import formats
from node.protocol.errors import Refused
from node.protocol.schedule import COMMITMENT_BUDGET, EPOCH_BLOCKS, KEPT_BLOCKS
from node.protocol.wire import Verify, canonical, digest_of

MAX_UIDS = 256
WEIGHTS_RATE_LIMIT = 100
_FIELDS, _FIELD_BYTES, _LEAST_WRITE = 3, 128, 100
_COLUMNS = (
    "hotkeys",
    "coldkeys",
    "total_stake",
    "validator_permit",
    "block_at_registration",
    "last_update",
)
_SETTINGS: dict[str, Any] = {
    "SubtensorModule.CommitRevealWeightsEnabled": False,  # The devnet has no drand network.
    "SubtensorModule.WeightsSetRateLimit": WEIGHTS_RATE_LIMIT,
    "SubtensorModule.WeightsVersionKey": 0,
    "SubtensorModule.MinAllowedWeights": 1,
    "SubtensorModule.MaxWeightsLimit": 65535,
    "SubtensorModule.SubnetEpochConsensus": "Yuma",
}

State = dict[str, Any]


class Ledger:
    """One subnet. Every block is final, and a write is on disk before it is acknowledged."""

    max_uids = MAX_UIDS

    def __init__(self, path: Path | str, netuid: int, seed: str, verify: Verify) -> None:
        """`netuid` and `seed` count only for a new chain. The seed makes the block hashes."""
        self._verify = verify
        self._db = db = sqlite3.connect(path, isolation_level=None)
        version = db.execute("PRAGMA user_version").fetchone()[0] or 1
        formats.DEVNET_CHAIN.require(version, str(path))
        db.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA user_version = {formats.DEVNET_CHAIN.newest};
            CREATE TABLE IF NOT EXISTS chain (netuid INTEGER, seed TEXT, head INTEGER);
            CREATE TABLE IF NOT EXISTS states (block INTEGER PRIMARY KEY, state TEXT);"""
        )
        if not db.execute("SELECT 1 FROM chain").fetchone():
            db.execute("INSERT INTO chain VALUES (?, ?, 0)", (netuid, seed))
        self.netuid, self._seed, self.head = db.execute("SELECT * FROM chain").fetchone()
        rows = db.execute("SELECT block, state FROM states ORDER BY block")
        self._states: dict[int, State] = {block: json.loads(state) for block, state in rows}
        self._states = self._states or {0: {"neurons": [], "commitments": {}, "nonces": {}}}

    def close(self) -> None:
        self._db.close()

    def seal(self) -> None:
        self._db.execute("UPDATE chain SET head = ?", (self.head + 1,))
        self.head += 1
        for block in [b for b in self._states if b <= self.head - KEPT_BLOCKS][:-1]:
            del self._states[block]
            self._db.execute("DELETE FROM states WHERE block = ?", (block,))

    def block_hash(self, block: int | None) -> str:
        """A block's hash, which begins with its number so that a read by hash needs no index."""
        if (block := self.head if block is None else block) > self.head or block < 0:
            raise Refused(f"block {block} does not exist")
        return f"0x{block:08x}{digest_of(canonical([self._seed, block]))[8:]}"

    def _at(self, block: int) -> State:
        if block <= self.head - KEPT_BLOCKS:
            raise Refused(f"State already discarded for block {block}")
        return self._states[max(known for known in self._states if known <= block)]

    def _save(self, state: State) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO states VALUES (?, ?)", (self.head + 1, json.dumps(state))
        )
        self._states[self.head + 1] = state

    def query(self, item: str, params: list[Any], block_hash: str | None) -> Any:
        block = self.head if block_hash is None else int(block_hash[2:10], 16)
        if block_hash not in (None, self.block_hash(block)):
            raise Refused("no block has that hash")
        state = self._at(block)
        neurons = state["neurons"] if params[0] == self.netuid else []
        match item:
            case "SubnetInfoRuntimeApi.get_metagraph":
                return self._metagraph(block, neurons) if params[0] == self.netuid else None
            case "Commitments.CommitmentOf":
                return list(state["commitments"].items())
            case "SubtensorModule.Uids":
                return _uid(neurons, params[1])
            case "SubtensorModule.LastUpdate":
                return [neuron["last_update"] for neuron in neurons]
            case "SubtensorModule.Weights":
                return [(uid, n["weights"]) for uid, n in enumerate(neurons) if n["weights"]]
        if item not in _SETTINGS:
            raise Refused(f"the devnet does not have {item}")
        return _SETTINGS[item]

    def _metagraph(self, block: int, neurons: list[State]) -> State:
        return {column: [neuron[column] for neuron in neurons] for column in _COLUMNS} | {
            "netuid": self.netuid,
            "block": block,
            "tempo": EPOCH_BLOCKS,
            "last_step": block - block % EPOCH_BLOCKS,
            "blocks_since_last_step": block % EPOCH_BLOCKS,
            "owner_hotkey": "",
            "owner_coldkey": "",
            "network_registered_at": 0,
            "max_uids": self.max_uids,
        }

    def register(self, hotkey: str, coldkey: str, stake: int, replace: int | None = None) -> int:
        """Give a hotkey a UID, and a permit if it has stake.

        A known hotkey keeps its UID. With `replace`, a new one takes over that UID.
        """
        state = deepcopy(self._at(self.head + 1))
        neurons = state["neurons"]
        if (uid := _uid(neurons, hotkey)) is None:
            uid = len(neurons) if replace is None else replace
            if uid >= self.max_uids or not 0 <= uid < len(neurons) + (replace is None):
                raise Refused(f"UID {uid} is not available")
            block = self.head + 1
            fresh = {"hotkeys": hotkey, "block_at_registration": block, "last_update": block}
            neurons[uid : uid + 1] = [fresh | {"weights": []}]
            for neuron in neurons:
                neuron["weights"] = [pair for pair in neuron["weights"] if pair[0] != uid]
        neurons[uid] |= {"coldkeys": coldkey, "total_stake": stake, "validator_permit": stake > 0}
        self._save(state)
        return uid

    def nonce(self, hotkey: str) -> int:
        return int(self._at(self.head + 1)["nonces"].get(hotkey, 0))

    def submit(self, hotkey: str, call: list[Any], nonce: int, signature: str) -> None:
        message = call_message(self.block_hash(0), call, nonce)
        if nonce != self.nonce(hotkey) or not self._verify(
            hotkey, message, bytes.fromhex(signature)
        ):
            raise Refused("the write has a bad signature or a used nonce")
        # One level deep is enough: a write replaces values, and never changes one.
        state = {key: value.copy() for key, value in self._at(self.head + 1).items()}
        module, function, params = call
        if params["netuid"] != self.netuid or (uid := _uid(state["neurons"], hotkey)) is None:
            raise Refused("HotKeyNotRegisteredInSubNet")
        if (module, function) == ("Commitments", "set_commitment"):
            self._commit(state, hotkey, params["info"]["fields"][0])
        elif (module, function) == ("SubtensorModule", "set_mechanism_weights"):
            self._set_weights(state, uid, params["dests"], params["weights"])
        else:
            raise Refused(f"the devnet does not have {module}.{function}")
        state["nonces"][hotkey] = nonce + 1
        self._save(state)

    def _commit(self, state: State, hotkey: str, fields: list[dict[str, str]]) -> None:
        if len(fields) > _FIELDS:
            raise Refused("TooManyFieldsInCommitmentInfo")
        size = 0
        for field in fields:
            ((kind, value),) = field.items()
            length = len(value) // 2 - 1
            if (
                kind != f"Raw{length}"
                or length > _FIELD_BYTES
                or not re.fullmatch("0x([0-9a-f]{2})*", value)
            ):
                raise Refused(f"a field must be RawN, with N bytes and at most {_FIELD_BYTES}")
            size += length
        block, old = self.head + 1, state["commitments"].get(hotkey)
        same_epoch = old and old["block"] // EPOCH_BLOCKS == block // EPOCH_BLOCKS
        if (
            used := (old["used"] if same_epoch else 0) + max(size, _LEAST_WRITE)
        ) > COMMITMENT_BUDGET:
            raise Refused("SpaceLimitExceeded")
        state["commitments"][hotkey] = {"block": block, "used": used, "info": {"fields": fields}}

    def _set_weights(self, state: State, uid: int, targets: list[int], values: list[int]) -> None:
        neurons, block = state["neurons"], self.head + 1
        if not neurons[uid]["validator_permit"]:
            raise Refused("NeuronNoValidatorPermit")
        if block - neurons[uid]["last_update"] < WEIGHTS_RATE_LIMIT:
            raise Refused("SettingWeightsTooFast")
        row = list(zip(targets, values, strict=True))
        valid = all(
            type(t) is type(v) is int and 0 <= t < len(neurons) and 0 <= v < 2**16 for t, v in row
        )
        if not valid or len(set(targets)) != len(row):
            raise Refused("UidVecContainInvalidOne")
        neurons[uid] = neurons[uid] | {"weights": row, "last_update": block}


def _uid(neurons: list[State], hotkey: str) -> int | None:
    return next((uid for uid, n in enumerate(neurons) if n["hotkeys"] == hotkey), None)
