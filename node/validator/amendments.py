"""Collects the amendments that the owner has posted, for a validator to put into its report."""

import asyncio
from dataclasses import dataclass

from node.failures.reporting import tolerating
from node.observe.events import Emit
from node.ports import Hub
from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.protocol.wire import Verify
from node.publishing.notices import posted_amendments
from node.store.folder import Folder

PATIENCE_SECONDS = 10
"""A slow Hub must not hold up the round. The amendments wait for the next one."""


@dataclass(eq=False, kw_only=True)
class PostedAmendments:
    """An amendment that any validator reports is adopted, as only the owner can have signed it."""

    hub: Hub
    folder: Folder
    verify: Verify
    emit: Emit

    async def collect(self, parent: Head, round_number: int) -> tuple[str, ...]:
        """The signed amendments that a record of this round can adopt."""
        run = parent.run
        if not run.spec.owner:
            return ()
        with tolerating(self.emit, "looking for amendments"), self.folder.scratch() as scratch:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    async for further in posted_amendments(
                        self.hub, parent.run, round_number, self.verify, scratch
                    ):
                        run = further
            except TimeoutError:
                raise Unavailable(f"the Hub did not answer in {PATIENCE_SECONDS} s") from None
        return tuple(each.signed for each in run.amendments[len(parent.run.amendments) :])
