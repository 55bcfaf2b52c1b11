"""The calls that the devnet's chain takes. Each refusal has the name that Subtensor gives it.

The files that are named are Subtensor's, under `pallets/`.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from node.chain.calls import FIELD_BYTES
from node.devnet.epochs import State
from node.devnet.settings import WEIGHTS_RATE_LIMIT, Settings
from node.protocol.errors import Refused
from node.protocol.schedule import COMMITMENT_BUDGET
from node.protocol.subnet import MOST_HIDDEN_WEIGHTS

_FIELDS, _LEAST_WRITE = 3, 100


def uid_of(neurons: list[State], hotkey: str) -> int | None:
    return next((uid for uid, n in enumerate(neurons) if n["hotkeys"] == hotkey), None)


@dataclass(frozen=True)
class Writes:
    """Changes the state of one block. Its values are replaced, as earlier blocks share them."""

    state: State
    settings: Settings
    block: int

    def apply(self, hotkey: str, name: str, params: dict[str, Any]) -> None:
        if (uid := uid_of(self.state["neurons"], hotkey)) is None:
            raise Refused("HotKeyNotRegisteredInSubNet")
        hidden = self.settings.commit_reveal
        if name == "Commitments.set_commitment":
            self._commit(hotkey, params["info"]["fields"][0])
        elif name == "SubtensorModule.set_mechanism_weights":
            if hidden:
                raise Refused("CommitRevealEnabled")
            row = self._checked_row(uid, params["dests"], params["weights"])
            self._count_as_active(uid, "SettingWeightsTooFast")
            self._change(uid, weights=row)
        elif name == "SubtensorModule.commit_timelocked_mechanism_weights":
            if not hidden:
                raise Refused("CommitRevealDisabled")
            self._hide_weights(uid, hotkey, str(params["commit"]))
        else:
            raise Refused(f"the devnet does not have {name}")

    def _change(self, uid: int, **columns: Any) -> None:
        self.state["neurons"][uid] = self.state["neurons"][uid] | columns

    def _commit(self, hotkey: str, fields: list[dict[str, str]]) -> None:
        """See `commitments/src/lib.rs`."""
        if self.settings.burn_commitments:
            raise Refused("FreeCommitmentDisabled")
        if len(fields) > _FIELDS:
            raise Refused("TooManyFieldsInCommitmentInfo")
        size = 0
        for field in fields:
            ((kind, value),) = field.items()
            length = len(value) // 2 - 1
            well_formed = kind == f"Raw{length}" and re.fullmatch("0x([0-9a-f]{2})*", value)
            if not well_formed or length > FIELD_BYTES:
                raise Refused(f"a field must be RawN, with N bytes and at most {FIELD_BYTES}")
            size += length
        epoch, old = self.state["epoch"]["index"], self.state["commitments"].get(hotkey)
        same_epoch = old and old["epoch"] == epoch
        used = (old["used"] if same_epoch else 0) + max(size, _LEAST_WRITE)
        if used > COMMITMENT_BUDGET:
            raise Refused("SpaceLimitExceeded")
        slot = {"block": self.block, "epoch": epoch, "used": used, "info": {"fields": fields}}
        self.state["commitments"][hotkey] = slot

    def _checked_row(self, uid: int, targets: list[int], values: list[int]) -> list[Any]:
        """See `subtensor/src/subnets/weights.rs`, for this and for the next two."""
        neurons, row = self.state["neurons"], list(zip(targets, values, strict=True))
        if not (targets == [uid] or neurons[uid]["validator_permit"]):
            raise Refused("NeuronNoValidatorPermit")
        valid = all(
            type(t) is type(v) is int and 0 <= t < len(neurons) and 0 <= v < 2**16 for t, v in row
        )
        if not valid or len(set(targets)) != len(row):
            raise Refused("UidVecContainInvalidOne")
        if targets != [uid] and len(row) < min(self.settings.least_weights, len(neurons)):
            raise Refused("WeightVecLengthIsLow")
        return row

    def _count_as_active(self, uid: int, too_fast: str) -> None:
        if self.block - self.state["neurons"][uid]["last_update"] < WEIGHTS_RATE_LIMIT:
            raise Refused(too_fast)
        self._change(uid, last_update=self.block)

    def _hide_weights(self, uid: int, hotkey: str, sealed: str) -> None:
        self._count_as_active(uid, "CommittingWeightsTooFast")
        hidden = self.state["hidden"]
        if sum(commit["hotkey"] == hotkey for commit in hidden) >= MOST_HIDDEN_WEIGHTS:
            raise Refused("TooManyUnrevealedCommits")
        hidden.append({"hotkey": hotkey, "block": self.block, "sealed": sealed})

    def reveal(self) -> None:
        """Open the last epoch's weights (`subtensor/src/coinbase/reveal_commits.rs`).

        Those that are not valid are dropped, and their validator is not told.
        """
        neurons, hidden, self.state["hidden"] = self.state["neurons"], self.state["hidden"], []
        for commit in hidden:
            with suppress(Refused, ValueError, TypeError, RecursionError):
                if (uid := uid_of(neurons, commit["hotkey"])) is not None:
                    targets, values, _ = json.loads(bytes.fromhex(commit["sealed"][2:]))
                    # A UID that has changed hands since the commit gets none of its weight.
                    row = [
                        (target, value)
                        for target, value in self._checked_row(uid, targets, values)
                        if neurons[target]["block_at_registration"] < commit["block"]
                    ]
                    self._change(uid, weights=row)
