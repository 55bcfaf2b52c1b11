"""What each validator has seen and measured, and how their words are combined.

Every function here gives the same result for the same statements, and most of the stake is needed
to move it. So honest validators that hold the same statements make the same record.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

from pydantic import Field

from node.protocol.figures import Probe, Trial, WorkTest
from node.protocol.messages import Accusations, Presence
from node.protocol.reasons import MISSING, Reason
from node.protocol.spec import SourceLosses
from node.protocol.units import MICRO
from node.protocol.weighted import weighted_quantile
from node.protocol.wire import Count, Digest, Document, Integer, Model, absent_unless_set

T = TypeVar("T", Presence, Reason)
Stakes = Mapping[str, int]
"""Of the round's active validators, by hotkey."""
MOST_AMENDMENTS = 4
"""In one report. Further ones wait for the next round."""


class Sighting(Model):
    """What one validator knows of one UID."""

    uid: Count
    holds: bool = absent_unless_set(False)
    """Whether the validator has all of the UID's update."""
    fault: Reason | None = absent_unless_set()
    """What was wrong with a delivery that failed."""
    presence: Presence | None = absent_unless_set()
    probe: Probe | None = absent_unless_set()
    """Of the UID's update in the parent record."""


class Report(Document):
    """All that a validator has to tell before the round's aggregate is computed."""

    kind = "report"
    max_bytes = 1 << 20
    parent: Digest
    sightings: Annotated[tuple[Sighting, ...], Field(fail_fast=True)]
    accusations: Accusations = ()
    amendments: Annotated[tuple[str, ...], Field(max_length=MOST_AMENDMENTS, fail_fast=True)] = ()
    """Those that the owner has posted, and that no record carries yet."""
    can_rewind: bool = absent_unless_set(False)
    """Whether the validator holds the state that this round is to rewind to."""


class TrialReport(Document):
    """What a validator measured of the state that the round's aggregate leads to."""

    kind = "trial"
    max_bytes = 16 << 10
    state: Digest
    loss: Count
    rise: Integer
    source_losses: SourceLosses = absent_unless_set({})


def is_majority(stakes: Stakes, hotkeys: Iterable[str]) -> bool:
    return 2 * sum(stakes.get(hotkey, 0) for hotkey in hotkeys) > sum(stakes.values())


@dataclass(frozen=True)
class Reports:
    """The reports of one round that build on its parent record."""

    stakes: Stakes
    reports: Sequence[Report]

    @cached_property
    def _sightings(self) -> dict[int, dict[str, Sighting]]:
        found: dict[int, dict[str, Sighting]] = {}
        for report in self.reports:
            for sighting in report.sightings:
                found.setdefault(sighting.uid, {})[report.signer] = sighting
        return found

    @property
    def reporters(self) -> list[str]:
        return [report.signer for report in self.reports]

    def holders(self, uid: int) -> list[str]:
        return [key for key, seen in self._sightings.get(uid, {}).items() if seen.holds]

    def obstacle(self, uid: int) -> Reason | None:
        """Why an update is missing, if most of the stake lacks it.

        A silent validator lacks nothing. So an update that is not missing has an honest holder.
        """
        if not is_majority(self.stakes, set(self.reporters).difference(self.holders(uid))):
            return None
        fault = self._most_said(uid, lambda seen: seen.fault if seen.fault in MISSING else None)
        return fault or Reason.UNDELIVERED

    def presence(self, uid: int) -> Presence | None:
        """A heartbeat that reached one validator is enough, as it earns nothing."""
        return self._most_said(uid, lambda seen: seen.presence)

    def _most_said(self, uid: int, word: Callable[[Sighting], T | None]) -> T | None:
        said = Counter[T]()
        for hotkey, seen in self._sightings.get(uid, {}).items():
            if value := word(seen):
                said[value] += self.stakes[hotkey]
        return max(sorted(said), key=said.__getitem__, default=None)

    def probe(self, uid: int) -> Probe | None:
        """The middle of the validators' probes. None unless most of the stake has one that agrees.

        Each figure lies between two bounds, each of which most of the stake vouches for. If every
        honest validator has probed, both lie among the honest figures. If some have not, liars can
        push the bounds apart, but never both to one side. So a wide gap discards the probe.
        """
        seen = self._sightings.get(uid, {}).items()
        probes = {hotkey: each.probe for hotkey, each in seen if each.probe}
        tests = {hotkey: probe.work for hotkey, probe in probes.items() if probe.work}
        if not is_majority(self.stakes, probes):
            return None
        figures = self._agreed(probes, "gain") | self._agreed(probes, "curvature")
        work = None
        if is_majority(self.stakes, tests):
            found = self._agreed(tests, "effect") | self._agreed(tests, "deviations", MICRO)
            if len(found) < len(WorkTest.model_fields):
                return None
            work = WorkTest(**found)
        return Probe(work=work, **figures) if len(figures) == len(Probe.model_fields) - 1 else None

    def _agreed(self, said: Mapping[str, Model], name: str, error: int = 0) -> dict[str, int]:
        """A figure, with its own error unless that is given. Empty if its bounds are too wide."""
        found = {}
        if not error:
            error, most = self._bounds(said, f"{name}_error")
            if most > 2 * error:
                return {}
            found[f"{name}_error"] = (error + most) // 2
        low, high = self._bounds(said, name)
        return found | {name: (low + high) // 2} if high - low <= error else {}

    def _bounds(self, said: Mapping[str, Model], name: str) -> tuple[int, int]:
        """Most of the stake says at least the first, and most of it says at most the second."""
        ordered = sorted((getattr(each, name), self.stakes[key]) for key, each in said.items())

        def reached_by_majority(pairs: Iterable[tuple[int, int]]) -> int:
            left = sum(self.stakes.values())
            return next(value for value, stake in pairs if (left := left - 2 * stake) < 0)

        return reached_by_majority(ordered[::-1]), reached_by_majority(ordered)

    @property
    def can_rewind(self) -> bool:
        return is_majority(self.stakes, (each.signer for each in self.reports if each.can_rewind))

    @property
    def accusations(self) -> set[str]:
        """They have not been checked."""
        return {each for report in self.reports for each in report.accusations}

    @property
    def amendments(self) -> list[tuple[str, ...]]:
        """The lists that validators offer, longest first. They have not been checked."""
        offered = sorted({report.amendments for report in self.reports})
        return sorted(offered, key=len, reverse=True)


def combined_trial(stakes: Stakes, reports: Iterable[TrialReport], state: str) -> Trial | None:
    """The median of each figure, by stake. None unless most of the stake has tried this state."""
    tried = {report.signer: report for report in reports if report.state == state}
    if not is_majority(stakes, tried):
        return None

    def median(said: Mapping[str, int]) -> int:
        return weighted_quantile([(value, stakes[key]) for key, value in said.items()], 1, 2) or 0

    sources: dict[str, dict[str, int]] = {}
    for hotkey, report in tried.items():
        for name, loss in report.source_losses.items():
            sources.setdefault(name, {})[hotkey] = loss
    return Trial(
        median({hotkey: report.loss for hotkey, report in tried.items()}),
        median({hotkey: report.rise for hotkey, report in tried.items()}),
        {name: median(said) for name, said in sorted(sources.items()) if is_majority(stakes, said)},
    )
