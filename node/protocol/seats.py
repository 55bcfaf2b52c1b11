"""Which validators decide a round, as its commit block shows them."""

from dataclasses import dataclass

from node.protocol.head import Head
from node.protocol.relay import steps_needed
from node.protocol.reports import is_majority
from node.protocol.subnet import Subnet
from node.protocol.tally import offering, stakes_of


@dataclass(frozen=True)
class Seats:
    round: int
    validators: tuple[str, ...]
    """All that are eligible and offer to validate, in the order of their hotkeys."""
    stakes: dict[str, int]
    """Of the active ones."""
    members: frozenset[str]
    """The active ones whose statements and endorsements count in the relays."""

    @classmethod
    def of(cls, parent: Head, subnet: Subnet, round_number: int) -> "Seats":
        """Newcomers wait until the relays have the steps for them, or they could split the rest."""
        run, stakes = parent.run, stakes_of(parent.run, subnet, round_number)
        spec, members = run.spec_in(round_number), frozenset(stakes)
        if steps_needed(stakes.values()) > spec.schedule.relay_room:
            known = parent.record.body.panel.reporters if parent.record else spec.validators.first
            if is_majority(stakes, seniors := members.intersection(known)):
                members = seniors
        offers = sorted(neuron.hotkey for neuron in offering(run, subnet, round_number))
        return cls(round_number, tuple(offers), stakes, members)
