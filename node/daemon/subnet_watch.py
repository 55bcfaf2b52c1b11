"""Holds the run against the subnet's settings, at start and later, as its owner may change them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from node.failures.retries import at_start, patiently
from node.observe.events import Alert, Emit, Trouble
from node.ports import Chain
from node.protocol import subnet_fit
from node.protocol.run import Run
from node.protocol.schedule import EPOCH_BLOCKS
from node.protocol.subnet_fit import Objection

TASK = "checking the subnet"


@dataclass(eq=False, kw_only=True)
class SubnetWatch:
    """Warns once of each objection. One that stops the run is an alert for as long as it lasts."""

    run: Run
    chain: Chain
    coldkey: str
    validator: bool
    trains: bool
    emit: Emit

    def __post_init__(self) -> None:
        self._told: list[Objection] = []

    async def check_at_start(self) -> None:
        """Raises NeedsOperator if the run cannot work.

        A starting node has read no amendments, so a schedule that can be amended is checked later.
        """
        look = partial(self._objections, with_schedule=not self.run.spec.owner)
        subnet_fit.require_none_fatal(objections := await at_start(self.emit, TASK, look))
        self._tell(objections)

    async def keep_checking(self, reached: Callable[[int], Awaitable[None]]) -> None:
        """`reached` waits for a block."""
        while True:
            await reached(await patiently(self.emit, TASK, self.chain.head) + EPOCH_BLOCKS)
            self._tell(await patiently(self.emit, TASK, self._objections))

    async def _objections(self, with_schedule: bool = True) -> list[Objection]:
        settings = await self.chain.settings()
        spec = self.run.spec_in(self.run.round_at(await self.chain.head()).number)
        found = list(subnet_fit.to_subnet(settings))
        if with_schedule:
            found += subnet_fit.to_schedule(spec, settings)
            # Finality may be late only for a moment, which must not keep a node from starting.
            found += [replace(o, fatal=False) for o in subnet_fit.to_lag(spec, settings) if o.fatal]
        if self.trains:
            found += subnet_fit.to_training(self.coldkey, self.validator, settings)
        return found

    def _tell(self, objections: list[Objection]) -> None:
        for objection in objections:
            if objection.fatal:
                self.emit(Alert(TASK, objection.cause, objection.remedy))
            elif objection not in self._told:
                self.emit(Trouble(TASK, f"{objection.cause}. {objection.remedy}"))
        self._told = objections
