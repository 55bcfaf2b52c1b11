"""A round's record, as a pure function of its parent and of what the validators have agreed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from node.protocol import sizing
from node.protocol.accusations import convict
from node.protocol.adoption import adopt, newly_adopted
from node.protocol.figures import Trial
from node.protocol.head import Head
from node.protocol.reasons import NOT_TAKEN_IN
from node.protocol.record import Entry, Finding, Outcome, Panel, Record
from node.protocol.rules import Rules
from node.protocol.timeline import amended_spec
from node.protocol.verdicts import admission
from node.protocol.verdicts.rulings import Verdicts
from node.protocol.wire import Verify


@dataclass(frozen=True)
class Facts:
    """What every honest validator knows alike once the reports are agreed on."""

    round: int
    block_hash: str
    panel: Panel
    findings: Sequence[Finding]
    data_hashes: tuple[tuple[int, str], ...] = ()
    accusations: tuple[str, ...] = ()
    amendments: tuple[str, ...] = ()
    """The owner's signed amendments that the record is to adopt."""
    can_rewind: bool = False
    """Whether most of the stake holds the state that an amendment rewinds to."""

    @classmethod
    def behind(cls, parent: Head, record: Record) -> "Facts":
        return cls(
            record.round,
            record.block_hash,
            record.panel,
            [entry.finding for entry in record.entries],
            record.data_hashes,
            record.accusations,
            newly_adopted(parent, record),
            record.outcome is Outcome.REWOUND,
        )


@dataclass(frozen=True)
class Decision:
    """First the verdicts, from which the aggregate is computed, and then the record."""

    parent: Head
    """With the swaps that the findings show."""
    facts: Facts
    verify: Verify

    @property
    def rules(self) -> Rules:
        return Rules.of(self.parent.run, self.facts.round)

    @cached_property
    def verdicts(self) -> Verdicts:
        convicts = {convict(self.parent, each, self.verify) for each in self.facts.accusations}
        return self.rules.verdicts(self.parent, self.facts.findings, convicts)

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.verdicts.entries if entry.is_accepted]

    def outcome(self, trial: Trial | None) -> Outcome:
        if not (self.accepted and trial):
            return Outcome.EMPTY
        return Outcome.ROLLED_BACK if self.rules.rolls_back(trial.rise) else Outcome.APPLIED

    def record(self, aggregate: Sequence[str], trial: Trial | None, state: str) -> Record:
        """`trial` is None if no update is accepted. `state` is the digest after the outcome."""
        parent, facts, verdicts = self.parent, self.facts, self.verdicts
        applied = trial if self.outcome(trial) is Outcome.APPLIED else None
        tokens = sum(entry.verdict.claimed or 0 for entry in self.accepted) if applied else 0
        record = Record(
            run=parent.run.id,
            round=facts.round,
            parent=parent.digest,
            parent_round=parent.round,
            block_hash=facts.block_hash,
            panel=facts.panel,
            data_hashes=facts.data_hashes,
            accusations=facts.accusations,
            entries=verdicts.entries,
            standings=verdicts.standings,
            norm=verdicts.norm,
            norm_is_limited=verdicts.norm_is_limited,
            pays=verdicts.pays,
            outcome=self.outcome(trial),
            aggregate=tuple(aggregate),
            trial_loss=trial.held_out_loss if trial else parent.loss,
            loss_rise=trial.rise if trial else None,
            loss=applied.held_out_loss if applied else parent.loss,
            source_losses=(applied or parent).source_losses,
            state=state,
            learned=parent.progress + bool(applied),
            waste=admission.count_waste(parent, facts.round, verdicts.entries),
            tokens=parent.tokens + tokens,
            amendments=adopt(parent.run, facts.round, facts.amendments, self.verify).amendments,
            rewound_by=parent.record.body.rewound_by if parent.record else 0,
            sizings=self._sizings(),
        )
        return self._rewound(record)

    def _rewound(self, record: Record) -> Record:
        """A rewind takes back the model and its place in the schedule. All credit stays."""
        amendment = self.parent.rewinding(record.round)
        if not (amendment and amendment.rewind and self.facts.can_rewind):
            return record
        earlier = amendment.rewind.model_dump(exclude={"round"})
        done = {"outcome": Outcome.REWOUND, "rewound_by": amendment.number}
        return record.model_copy(update=earlier | done | {"norm_is_limited": False})

    def _sizings(self) -> sizing.Sizings:
        run, facts = self.parent.run, self.facts
        miners = sum(bool(f.manifest) and f.obstacle not in NOT_TAKEN_IN for f in facts.findings)
        demand = sizing.Demand(miners, facts.panel.relay_steps, self.verdicts.proven_tokens)
        spec = amended_spec(run.spec, run.amendments, facts.round)
        if self.rules.rests(self.parent):  # The miners wait, and will all be back.
            demand = demand._replace(miners=self.rules.spec.schedule.miners or 0)
        return sizing.with_next(run.sizings, spec, facts.round, demand)
