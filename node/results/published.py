"""A run as its validators have published it, read without a wallet."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from node.chain.keys import verify
from node.old_formats import reading
from node.ports import Chain, Hub
from node.protocol.adoption import as_amended_in
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.tally import offering
from node.protocol.wire import Signed
from node.publishing import archive
from node.store import history

T = TypeVar("T")


def read_record(raw: bytes, run: Run, round_number: int | None = None) -> Signed[Record]:
    what = "the record" if round_number is None else f"the record of round {round_number}"
    try:
        record = reading.read_record(raw, verify)
        if record.body.run == run.id:
            reading.require_format_of(run, record.body)
            as_amended_in(run, record.body, verify)
    except Malformed as error:
        raise Malformed(f"{what} is not valid: {error}") from None
    body = record.body
    if (
        body.run != run.id
        or round_number not in (None, body.round)
        or body.parent_round >= body.round
    ):
        raise Malformed(f"{what} belongs to another run or round")
    return record


class Published:
    """Knows which repo holds each round's files, and downloads them on request."""

    def __init__(self, hub: Hub, run: Run, scratch: Path) -> None:
        self.hub, self.run, self.scratch = hub, run, scratch
        self.repos: list[str] = []
        self._shards: dict[int, int] = {}
        self._where: dict[str, dict[int, str]] = {
            part: {} for part in (history.RECORD, history.AGGREGATE, history.UPDATES)
        }

    async def add(self, repos: Sequence[str]) -> None:
        """List these repos' files. Later repos only fill the gaps of earlier ones."""
        for repo in repos:
            files = await self.hub.files(repo)
            self.repos.append(repo)
            for number, shards in history.files_of_updates(self.run.id, files).items():
                self._shards.setdefault(number, len(shards))
            for part, where in self._where.items():
                for number in history.rounds_with(self.run.id, part, files):
                    where.setdefault(number, repo)

    async def add_those_that_answer(self, repos: Iterable[str | None]) -> None:
        for repo in filter(None, dict.fromkeys(repos)):
            with suppress(Unavailable):
                await self.add([repo])

    def rounds(self, part: str = history.RECORD) -> list[int]:
        return sorted(self._where[part])

    def has(self, number: int, part: str) -> bool:
        return number in self._where[part]

    async def part(self, number: int, part: str, read: Callable[[Path], T]) -> T:
        if not self.has(number, part):
            raise Unavailable(f"{history.path(self.run.id, number, part)} is not published")
        repo = self._where[part][number]
        return await archive.download_part(
            self.hub, repo, self.run, number, part, self.scratch, read
        )

    async def updates(self, number: int) -> Mapping[str, bytes]:
        """A round's manifests and pieces, by digest."""
        shards = [await self.part(number, history.UPDATES, history.Bundle)]
        source = self.hub, self._where[history.UPDATES][number], self.run, number
        room = archive.most_update_bytes(self.run, number) - shards[0].size
        for part in map(history.updates_shard, range(1, self._shards[number])):
            shards.append(await archive.download_part(*source, part, self.scratch, history.Bundle))
            if (room := room - shards[-1].size) < 0:
                raise Malformed(f"the updates of round {number} are larger than they can be")
        return ChainMap(*shards)  # type: ignore[arg-type]

    async def record(self, number: int) -> Signed[Record]:
        return read_record(
            await self.part(number, history.RECORD, Path.read_bytes), self.run, number
        )


async def validators_repos(chain: Chain, run: Run) -> list[str | None]:
    subnet = await chain.subnet(await chain.head())
    validators = offering(run, subnet, run.round_at(subnet.block).number)
    return [each.commitment.repo for each in validators if each.commitment]


def require_parent(child: Record, parent: Pointer) -> None:
    if child.parent_pointer != parent:
        raise Malformed(
            f"the record of round {child.round} does not follow that of round {parent.round}"
        )
