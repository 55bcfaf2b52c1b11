"""How validators agree on which updates arrived, though some of them lie.

Each signs an *inventory* of what it holds. An update is *absent* if the inventories of more than
half of the stake lack it. A liar could show its inventory to some validators only, or show them
different ones. So inventories are passed on in steps, as in Dolev and Strong's broadcast: in step
k, a validator accepts one that k validators have signed, and adds its own signature.

What an honest validator accepts before the last step, the others accept in the next. What it
accepts in the last step has more signatures than there are liars, so an honest one has passed it on
already. All honest validators thus end with the same inventories. docs/protocol.md has the rest.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from node.protocol.errors import Malformed
from node.protocol.messages import Endorsement, Inventory
from node.protocol.schedule import Round
from node.protocol.wire import Signed, Signer, Verify, seal, unseal

LEAST_STEP_BLOCKS = 2
"""Nodes do not see a block at the same moment, so one block would leave no time for a call."""


def step_ends(now: Round, stakes: Iterable[int]) -> list[int]:
    """The block at which each step ends. There is one more than there can be liars, if they fit."""
    ascending, blocks = sorted(stakes), now.shared - now.offered
    liars = sum(2 * stake < sum(ascending) for stake in accumulate(ascending))
    steps = min(liars + 1, blocks // LEAST_STEP_BLOCKS)
    return [now.offered + blocks * step // steps for step in range(1, steps + 1)]


class Inventories:
    """The inventories that one validator has accepted in a round, starting with its own.

    A message has a line for each: the signed inventory and then its endorsements, between tabs.
    """

    def __init__(
        self, own: Inventory, stakes: Mapping[str, int], signer: Signer, verify: Verify
    ) -> None:
        """`stakes` are those of the active validators, by hotkey. Nobody else's word counts."""
        self.own, self._stakes, self._signer, self._verify = own, stakes, signer, verify
        self._accepted: dict[str, list[Signed[Inventory]]] = {}
        self._lines: list[list[bytes]] = []
        if own.signer in stakes:
            signed = seal(own, signer)
            self._accepted[own.signer], self._lines = [signed], [[signed.raw]]

    def message(self, step: int) -> bytes:
        """All that another validator could accept in this step."""
        return b"\n".join(b"\t".join(line) for line in self._lines if len(line) >= step)

    def check(self, message: bytes, step: int) -> list[tuple[Signed[Inventory], list[bytes]]]:
        """A message's new inventories, each with its line. This is slow, and changes nothing."""
        lines = message.split(b"\n", 2 * len(self._stakes)) if message else []
        if len(lines) > 2 * len(self._stakes):
            raise Malformed("it sent more inventories than the validators can have made")
        found = []
        for line in lines:
            parts = line.split(b"\t", len(self._stakes) - 1)
            if self._is_news(unseal(Inventory, parts[0], None)):
                found.append(self._checked(parts, step))
        return found

    def accept(self, inventory: Signed[Inventory], line: list[bytes]) -> None:
        """Take in one that `check` has returned, and endorse it."""
        if self._is_news(inventory):
            self._accepted.setdefault(inventory.body.signer, []).append(inventory)
            if (me := self.own.signer) in self._stakes and me != inventory.body.signer:
                word = Endorsement(
                    run=self.own.run, round=self.own.round, signer=me, inventory=inventory.digest
                )
                self._lines.append([*line, seal(word, self._signer).raw])

    def _is_news(self, inventory: Signed[Inventory]) -> bool:
        """Two inventories prove that their signer lies, and a third would prove nothing more."""
        known = self._accepted.get(inventory.body.signer, [])
        return len(known) < 2 and all(each.digest != inventory.digest for each in known)

    def _checked(self, line: list[bytes], step: int) -> tuple[Signed[Inventory], list[bytes]]:
        inventory = unseal(Inventory, line[0], self._verify)
        endorsements = [unseal(Endorsement, raw, self._verify).body for raw in line[1:]]
        words = [inventory.body, *endorsements]
        if (
            any((word.run, word.round) != (self.own.run, self.own.round) for word in words)
            or any(word.inventory != inventory.digest for word in endorsements)
            or len({word.signer for word in words} & self._stakes.keys()) < max(step, len(words))
        ):
            raise Malformed(f"an inventory is not signed by {step} of this round's validators")
        # After a restart, this node's own endorsement may come back to it. It must not sign twice.
        mine = [word.signer == self.own.signer for word in endorsements]
        return inventory, [
            line[0],
            *(raw for raw, own in zip(line[1:], mine, strict=True) if not own),
        ]

    @property
    def _counted(self) -> list[Inventory]:
        return [signed[0].body for signed in self._accepted.values() if len(signed) == 1]

    def absent(self, uids: Iterable[int]) -> set[int]:
        """Of these UIDs. A validator that is silent, or has two inventories, lacks nothing."""
        wanted, lacking = set(uids), Counter[int]()
        for inventory in self._counted:
            lacking.update(
                dict.fromkeys(wanted.difference(inventory.uids), self._stakes[inventory.signer])
            )
        total = sum(self._stakes.values())
        return {uid for uid, stake in lacking.items() if 2 * stake > total}

    def accusations(self) -> set[str]:
        """They have not been checked."""
        return {each for inventory in self._counted for each in inventory.accusations}
