"""The devnet's chain state, block by block, under Subtensor's storage names."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from node.chain.devnet import call_message
from node.devnet import epochs
from node.devnet.epochs import State
from node.devnet.settings import Settings
from node.devnet.writes import Writes, uid_of
from node.old_formats.devnet import convert_chain
from node.protocol import formats
from node.protocol.errors import Refused
from node.protocol.schedule import KEPT_BLOCKS
from node.protocol.wire import Verify, canonical, digest_of

_COLUMNS = (
    *("hotkeys", "coldkeys", "total_stake", "validator_permit", "block_at_registration"),
    *("last_update", "incentives", "emission"),
)


class ChainState:
    """One subnet. A write goes into the block after `head`, and is on disk when it returns."""

    def __init__(
        self, path: Path | str, netuid: int, seed: str, verify: Verify, **changes: Any
    ) -> None:
        """`netuid` and `seed` count only for a new chain. The seed makes the block hashes.

        `changes` are to the chain's `Settings`, and stay.
        """
        self._verify = verify
        self._db = db = sqlite3.connect(path, isolation_level=None)
        convert_chain(db, path)
        db.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA user_version = {formats.DEVNET_CHAIN.newest};
            CREATE TABLE IF NOT EXISTS chain (netuid INTEGER, seed TEXT, head INTEGER);
            CREATE TABLE IF NOT EXISTS settings (id PRIMARY KEY, settings TEXT, final INTEGER);
            CREATE TABLE IF NOT EXISTS states (block INTEGER PRIMARY KEY, state TEXT);"""
        )
        if not db.execute("SELECT 1 FROM chain").fetchone():
            self._store(Settings(), 0)
            db.execute("INSERT INTO chain VALUES (?, ?, 0)", (netuid, seed))
        self.netuid, self._seed, self.head = db.execute("SELECT * FROM chain").fetchone()
        stored, self._final_before = db.execute("SELECT settings, final FROM settings").fetchone()
        self.settings = Settings.model_validate_json(stored)
        self.change(**changes)
        rows = db.execute("SELECT block, state FROM states ORDER BY block").fetchall()
        self._states: dict[int, State] = {at: json.loads(state) for at, state in rows}
        first = {"epoch": {"index": 0, "block": 0}, "hidden": [], "neurons": []}
        self._states.setdefault(0, first | {"commitments": {}, "nonces": {}})

    def close(self) -> None:
        self._db.close()

    def change(self, **changes: Any) -> None:
        settings = Settings.model_validate(self.settings.model_dump() | changes)
        self._store(settings, self.final)

    def _store(self, settings: Settings, final: int) -> None:
        """`final` is kept so that a longer lag cannot take back a block's finality."""
        row = settings.model_dump_json(), final
        self._db.execute("INSERT OR REPLACE INTO settings VALUES (0, ?, ?)", row)
        self.settings, self._final_before = settings, final

    @property
    def final(self) -> int:
        return int(max(self._final_before, self.head - self.settings.finality_lag))

    def seal(self) -> None:
        self._db.execute("UPDATE chain SET head = ?", (self.head + 1,))
        self.head += 1
        for block in sorted(b for b in self._states if b <= self.final - KEPT_BLOCKS)[:-1]:
            del self._states[block]
            self._db.execute("DELETE FROM states WHERE block = ?", (block,))
        if self.head + 1 - self._at(self.head + 1)["epoch"]["block"] >= self.settings.tempo:
            self._run_epoch()

    def _run_epoch(self) -> None:
        """At the start of the next block. As on the chain, the reveal comes just after the pay."""
        state, block = self._next_state(), self.head + 1
        state["neurons"] = epochs.after_epoch(state["neurons"], self.settings, block)
        state["epoch"] = {"index": state["epoch"]["index"] + 1, "block": block}
        Writes(state, self.settings, block).reveal()
        self._save(state)

    def block_hash(self, block: int | None) -> str:
        """A block's hash, which begins with its number so that a read by hash needs no index."""
        if (block := self.head if block is None else block) > self.head or block < 0:
            raise Refused(f"block {block} does not exist")
        return f"0x{block:08x}{digest_of(canonical([self._seed, block]))[8:]}"

    def _number(self, block_hash: str | None) -> int:
        block = self.head if block_hash is None else int(block_hash[2:10], 16)
        if block_hash not in (None, self.block_hash(block)):
            raise Refused("no block has that hash")
        return int(block)

    def _at(self, block: int) -> State:
        if block <= self.final - KEPT_BLOCKS:
            raise Refused(f"State already discarded for block {block}")
        return self._states[max(known for known in self._states if known <= block)]

    def _next_state(self) -> State:
        """A copy to change. One level deep is enough: values are replaced, and never changed."""
        return {key: value.copy() for key, value in self._at(self.head + 1).items()}

    def _save(self, state: State) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO states VALUES (?, ?)", (self.head + 1, json.dumps(state))
        )
        self._states[self.head + 1] = state

    def storage(self, items: Sequence[Sequence[Any]], block_hash: str | None = None) -> list[Any]:
        """The values of these storage items. One that the devnet does not have is None."""
        state = self._at(block := self._number(block_hash))
        neurons, epoch = state["neurons"], state["epoch"]
        values = self.settings.storage() | {
            "Number": block,
            "SubnetworkN": len(neurons),
            "LastEpochBlock": epoch["block"],
            "SubnetEpochIndex": epoch["index"],
            "BlocksSinceLastStep": block - epoch["block"],
        }

        def value(name: str, keys: Sequence[Any]) -> Any:
            if name == "CommitmentOf":
                return state["commitments"].get(keys[1])
            if name == "Weights":
                return neurons[keys[1]]["weights"] if 0 <= keys[1] < len(neurons) else []
            return values.get(name)

        return [value(name, keys) for _, name, keys in items]

    def metagraph(self, netuid: int, block_hash: str | None) -> Mapping[str, Any] | None:
        state = self._at(block := self._number(block_hash))
        if netuid != self.netuid:
            return None
        return {name: [neuron.get(name, 0) for neuron in state["neurons"]] for name in _COLUMNS} | {
            "netuid": netuid,
            "block": block,
            "tempo": self.settings.tempo,
            "last_step": state["epoch"]["block"],
            "blocks_since_last_step": block - state["epoch"]["block"],
            "owner_hotkey": "",
            "owner_coldkey": self.settings.owner,
            "network_registered_at": 0,
            "max_uids": self.settings.max_uids,
        }

    def register(self, hotkey: str, coldkey: str, stake: int, replace: int | None = None) -> int:
        """Give a hotkey a UID. A known one keeps its own, and on a full subnet one is evicted.

        With `replace`, a new hotkey takes over that UID. Stake brings a permit at the next epoch,
        or at once while the subnet is being set up, which lasts until the first commitment.
        """
        state, block = self._next_state(), self.head + 1
        neurons = state["neurons"]
        if (uid := uid_of(neurons, hotkey)) is None:
            if replace is None and len(neurons) >= self.settings.max_uids:
                replace = epochs.evicted(neurons, self.settings, block)
            if replace is not None and not 0 <= replace < len(neurons):
                raise Refused(f"UID {replace} is not available")
            uid = len(neurons) if replace is None else replace
            fresh = {"hotkeys": hotkey, "block_at_registration": block, "last_update": block}
            neurons[uid : uid + 1] = [fresh | {"weights": [], "validator_permit": False}]
            neurons[:] = [
                n | {"weights": [pair for pair in n["weights"] if pair[0] != uid]} for n in neurons
            ]
        permit = neurons[uid]["validator_permit"] if state["commitments"] else stake > 0
        changes = {"coldkeys": coldkey, "total_stake": stake, "validator_permit": permit}
        neurons[uid] = neurons[uid] | changes
        self._save(state)
        return uid

    def swap(self, old: str, new: str) -> int:
        """The new hotkey keeps the UID and its registration block (`swap/swap_hotkey.rs`)."""
        state = self._next_state()
        if (uid := uid_of(state["neurons"], old)) is None:
            raise Refused(f"hotkey {old} is not registered")
        if uid_of(state["neurons"], new) is not None:
            raise Refused("HotKeyAlreadyRegisteredInSubNet")
        changes = {"hotkeys": new, "formerly": [*self.former_hotkeys(uid), old]}
        state["neurons"][uid] = state["neurons"][uid] | changes
        self._save(state)
        return uid

    def former_hotkeys(self, uid: int) -> list[str]:
        return list(self._at(self.head + 1)["neurons"][uid].get("formerly", ()))

    def drop_commitments(self, is_dropped: Callable[[str], bool]) -> None:
        """Subtensor has no such call. It is how a devnet's host puts a hotkey out."""
        state = self._next_state()
        for hotkey in filter(is_dropped, list(state["commitments"])):
            state["commitments"][hotkey] = state["commitments"][hotkey] | {"info": {"fields": []}}
        self._save(state)

    def seat_of(self, hotkey: str) -> tuple[int, int] | None:
        """A hotkey's UID and stake, with the writes that no block shows yet."""
        neurons = enumerate(self._at(self.head + 1)["neurons"])
        return next(((uid, n["total_stake"]) for uid, n in neurons if n["hotkeys"] == hotkey), None)

    def nonce(self, hotkey: str) -> int:
        return int(self._at(self.head + 1)["nonces"].get(hotkey, 0))

    def submit(self, hotkey: str, call: list[Any], nonce: int, signature: str) -> None:
        message = call_message(self.block_hash(0), call, nonce)
        if not self._verify(hotkey, message, bytes.fromhex(signature)):
            raise Refused("the write has a bad signature")
        if nonce != self.nonce(hotkey):
            raise Refused("the write has a used nonce")
        state, (module, function, params) = self._next_state(), call
        if params["netuid"] != self.netuid:
            raise Refused("HotKeyNotRegisteredInSubNet")
        writes = Writes(state, self.settings, self.head + 1)
        writes.apply(hotkey, f"{module}.{function}", params)
        state["nonces"][hotkey] = nonce + 1
        self._save(state)
