"""Gives a node's trainer and judge the data of each round, which amendments can change."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from node.data.corpus import Corpus
from node.observe.events import Emit, Trouble
from node.protocol.errors import MusterError
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.runtime.tasks import end

OpenData = Callable[[RunSpec], Corpus]
"""Opens the data that a spec names and pins. It blocks, and may take long."""


@dataclass(eq=False, kw_only=True)
class DataChanges:
    """Opens new data as soon as its amendment is known, and warns in every round that it cannot."""

    run: Run
    corpus: Corpus
    """The data that the trainer and the judge have now."""
    open_data: OpenData
    users: Sequence[Callable[[Corpus], None]]
    emit: Emit

    def __post_init__(self) -> None:
        self._opening: dict[str, asyncio.Task[Corpus | None]] = {}

    async def ready_for(self, round_number: int) -> bool:
        """Whether the trainer and the judge have this round's data. Call it between rounds."""
        now = self.run.stage(round_number)
        wanted = {s.spec.genesis.data: s for s in reversed(self.run.stages) if s.first >= now.first}
        wanted.pop(self.corpus.digest, None)
        self._opening = {
            digest: task
            for digest, task in self._opening.items()
            if not task.done() or (digest in wanted and task.result())
        }
        for digest, stage in wanted.items():
            if digest not in self._opening:
                self._opening[digest] = asyncio.ensure_future(self._open(stage.spec, stage.first))
        if (digest := now.spec.genesis.data) in wanted:
            if not (corpus := await asyncio.shield(self._opening[digest])):
                return False
            self.corpus = corpus
            for use in self.users:
                use(corpus)
        return True

    async def _open(self, spec: RunSpec, first_round: int) -> Corpus | None:
        try:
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
        await end(list(self._opening.values()))
