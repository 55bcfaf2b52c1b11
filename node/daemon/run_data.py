"""Opens the data of a run's specs for one node, from its own copy or from its devnet.

The calls block, and run outside the event loop's thread.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from node.chain.keys import verify
from node.config.schema import NodeConfig, secret
from node.data.corpus import Corpus
from node.data.opening import DataAccess
from node.data.tokens import Tokenizer
from node.hub.client import HubClient
from node.protocol.amendments import data_of
from node.protocol.errors import ConfigError, Malformed, Refused
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.publishing import notices, shared_data
from node.store.folder import Folder


@dataclass(frozen=True)
class RunData:
    """`genesis` is a folder with the run's tokenizer."""

    config: NodeConfig
    access: DataAccess
    run: Run
    genesis: Path

    def open(self, spec: RunSpec) -> Corpus:
        shared = Folder(self.config.folder).shared_data
        if self.access.path == shared:
            self._fetch(spec)
        try:
            return self.access.for_spec(spec, self._tokenizer())
        except ConfigError:
            if self.access.path == shared or not (spec.data.is_local and self._fetch(spec)):
                raise
        return replace(self.access, path=shared).for_spec(spec, self._tokenizer())

    def open_first(self) -> tuple[RunSpec, Corpus]:
        """Some data to start with, until the records tell which is due.

        A node that joins late may have only what an amendment has brought. If it has none at all,
        the error is about the newest.
        """
        try:
            return self.run.spec, self.open(self.run.spec)
        except (ConfigError, Refused):
            if not (self.run.spec.owner and (later := asyncio.run(self._amended()))):
                raise
        failures = []
        for spec in reversed(later):
            try:
                return spec, self.open(spec)
            except (ConfigError, Refused) as error:
                failures.append(error)
        raise failures[0]

    async def _amended(self) -> list[RunSpec]:
        """One spec for each other data that the owner has signed for, oldest first."""
        specs = {}
        with Folder(self.config.folder).scratch() as scratch, suppress(Malformed):
            async for run in notices.posted_amendments(self._hub(), self.run, 0, verify, scratch):
                specs[data_of(run.stages[-1].spec)] = run.stages[-1].spec
        return [spec for data, spec in specs.items() if data != data_of(self.run.spec)]

    def _fetch(self, spec: RunSpec) -> bool:
        return asyncio.run(shared_data.fetch(self._hub(), self.config, self.run, [spec]))

    def _hub(self) -> HubClient:
        options = self.config.hub
        return HubClient(options.endpoint, secret(options.token), options.timeout)

    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.of_run(self.run.spec.genesis, self.genesis)
