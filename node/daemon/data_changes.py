"""Gives a node's trainer and judge the data of each round, which amendments can change."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from node.concurrency import cancel_all
from node.data.corpus import Corpus
from node.observe.events import Emit, Trouble
from node.protocol.amendments import data_of
from node.protocol.errors import MusterError
from node.protocol.run import Run
from node.protocol.spec import RunSpec

OpenData = Callable[[RunSpec], Corpus]
"""Opens the data that a spec names and pins. It blocks, and may take long."""


@dataclass(eq=False, kw_only=True)
class DataChanges:
    """Opens new data as soon as its amendment is known, and warns in every round that it cannot."""

    run: Run
    spec: RunSpec
    """A spec with the data that the trainer and the judge have now."""
    open_data: OpenData
    users: Sequence[Callable[[Corpus], None]]
    emit: Emit

    def __post_init__(self) -> None:
        self._opening: dict[Hashable, asyncio.Task[Corpus | None]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def ready_for(self, round_number: int) -> bool:
        """Whether the trainer and the judge have this round's data. Call it between rounds."""
        now = self.run.stage(round_number)
        wanted = {data_of(s.spec): s for s in reversed(self.run.stages) if s.first >= now.first}
        wanted.pop(data_of(self.spec), None)
        self._opening = {
            data: task
            for data, task in self._opening.items()
            if not task.done() or (data in wanted and task.result())
        }
        for data, stage in wanted.items():
            if data not in self._opening:
                self._opening[data] = asyncio.ensure_future(self._open(stage.spec, stage.first))
        if data_of(now.spec) in wanted:
            if not (corpus := await asyncio.shield(self._opening[data_of(now.spec)])):
                return False
            self.spec = now.spec
            for use in self.users:
                use(corpus)
        return True

    async def _open(self, spec: RunSpec, first_round: int) -> Corpus | None:
        try:
            async with self._one_at_a_time:  # Two mixes may share a source, and so its files.
                return await asyncio.to_thread(self.open_data, spec)
        except (MusterError, OSError) as error:
            self.emit(
                Trouble(
                    "opening new data",
                    f"the run trains on other data from round {first_round}, and this node sits "
                    f"out from then until it has that data: {error}",
                )
            )
            return None

    async def close(self) -> None:
        await cancel_all(list(self._opening.values()))
