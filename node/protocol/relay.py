"""How validators come to hold the same signed statements, though some of them lie.

A liar could show its statement to some validators only, or show them different ones. So statements
are passed on in steps, as in Dolev and Strong's broadcast: in step k, a validator accepts one that
k validators have signed, and adds its own signature.

What an honest validator accepts before the last step, the others accept in the next. What it
accepts in the last step has more signatures than there are liars, so an honest one has passed it on
already. All honest validators thus end with the same statements.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

from node.protocol.errors import Malformed
from node.protocol.messages import Endorsement
from node.protocol.schedule import MOST_RELAY_STEPS, STEP_BLOCKS
from node.protocol.wire import Document, Signed, Signer, Verify, seal, unseal

D = TypeVar("D", bound=Document)
PAGE_BYTES = 2 << 20
"""A message ends with the line that fills this, so that long statements cannot crowd others out."""


def steps_needed(stakes: Iterable[int]) -> int:
    """One more than the most validators that could share under half of the stake."""
    ascending = sorted(stakes)
    total = sum(ascending)
    if not ascending or 2 * ascending[-1] > total:  # That validator decides alone.
        return 1
    return min(1 + sum(2 * stake < total for stake in accumulate(ascending)), MOST_RELAY_STEPS)


def step_ends(blocks: range, stakes: Iterable[int]) -> list[int]:
    """The block at which each step ends, if the relay has these blocks."""
    steps = min(steps_needed(stakes), len(blocks) // STEP_BLOCKS)
    return [blocks.start + len(blocks) * step // steps for step in range(1, steps + 1)]


@dataclass(frozen=True)
class Line(Generic[D]):
    """A statement, with the endorsements of the validators that have passed it on."""

    statement: Signed[D]
    endorsements: tuple[bytes, ...] = ()

    @property
    def raw(self) -> bytes:
        return b"\t".join([self.statement.raw, *self.endorsements])


@dataclass(eq=False)
class Relayed(Generic[D]):
    """The statements of one kind that one validator has accepted in a round."""

    kind: type[D]
    run: str
    round: int
    members: Collection[str]
    """The validators whose word counts. Others can only listen."""
    signer: Signer
    verify: Verify

    def __post_init__(self) -> None:
        self._accepted: dict[str, list[Line[D]]] = {}

    @property
    def statements(self) -> list[D]:
        """In the order of their signers. A validator that signed two counts as silent."""
        accepted = (lines for _, lines in sorted(self._accepted.items()))
        return [lines[0].statement.body for lines in accepted if len(lines) == 1]

    @property
    def digests(self) -> set[str]:
        return {line.statement.digest for lines in self._accepted.values() for line in lines}

    def add_own(self, statement: D) -> None:
        if statement.signer in self.members:
            self.accept(Line(seal(statement, self.signer)))

    def message(self, step: int, known: Collection[str] = ()) -> tuple[bytes, bool]:
        """What a validator that knows these digests could accept, and whether there is more."""
        page, size = list[bytes](), 0
        for lines in self._accepted.values():
            for line in lines:
                if 1 + len(line.endorsements) >= step and line.statement.digest not in known:
                    if size > PAGE_BYTES:
                        return b"\n".join(page), True
                    page.append(line.raw)
                    size += len(page[-1])
        return b"\n".join(page), False

    def check(self, message: bytes, step: int) -> list[Line[D]]:
        """A message's lines. This is slow, and changes nothing."""
        lines = message.split(b"\n", 2 * len(self.members)) if message else []
        if len(lines) > 2 * len(self.members):
            raise Malformed(f"it sent more {self.kind.kind}s than the validators can have made")
        return [self._checked(line.split(b"\t", len(self.members) - 1), step) for line in lines]

    def _checked(self, parts: list[bytes], step: int) -> Line[D]:
        statement = unseal(self.kind, parts[0], self.verify)
        endorsements = [unseal(Endorsement, raw, self.verify) for raw in parts[1:]]
        words: list[Document] = [statement.body, *(each.body for each in endorsements)]
        if (
            any((word.run, word.round) != (self.run, self.round) for word in words)
            or any(each.body.statement != statement.digest for each in endorsements)
            or len({word.signer for word in words} & {*self.members}) < max(step, len(words))
        ):
            raise Malformed(f"a {self.kind.kind} is not signed by {step} of the round's validators")
        # After a restart, this node's own endorsement may come back to it. It must not sign twice.
        others = (each.raw for each in endorsements if each.signer != self.signer.hotkey)
        return Line(statement, tuple(others))

    def accept(self, line: Line[D]) -> None:
        """Take in a line that `check` has returned, and endorse it."""
        statement, me = line.statement, self.signer.hotkey
        known = self._accepted.setdefault(statement.signer, [])
        # Two statements prove that their signer lies, and a third would prove nothing more.
        if len(known) == 2 or any(each.statement.digest == statement.digest for each in known):
            return
        if me in self.members and me != statement.signer:
            word = Endorsement(
                run=self.run, round=self.round, signer=me, statement=statement.digest
            )
            line = Line(statement, (*line.endorsements, seal(word, self.signer).raw))
        known.append(line)
