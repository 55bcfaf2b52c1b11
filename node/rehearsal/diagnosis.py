"""What a rehearsal's records say about a run spec: its proof, its cost, and what to change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from statistics import mean

from node.protocol.figures import PROVEN
from node.protocol.messages import Presence
from node.protocol.reasons import MEANINGS, WITHOUT_UPDATE, Reason, Status
from node.protocol.record import Entry, Outcome, Record
from node.protocol.spec import RunSpec
from node.protocol.units import BLOCK_SECONDS, MICRO
from node.protocol.verdicts.pay import OPENING_EVIDENCE
from node.rehearsal.kinds import CHEATS

MINER = "miner"
PATIENCE_ROUNDS = 8
"""A newcomer should be paid within this many rounds."""
MOST_USEFUL_SAMPLES = 512
_TRUST = "if the miners know each other, list them in scoring.trusted"
_LOWER_RATE = "Lower training.learning_rate, or raise training.warmup_steps."


@dataclass(frozen=True)
class Proof:
    """How soon honest work is proven."""

    trusted: bool
    deviations: float | None
    """The mean evidence of one round, in standard deviations. None if no work was tested."""
    round: int | None
    """Every honest miner was paid for this round and those before it. None if some were not."""
    rounds_needed: int | None
    """What that evidence makes likely. None if there is none."""


@dataclass(frozen=True)
class Judging:
    """What a validator's probes cost on this machine, and the time that a round has for it."""

    seconds_per_update: float
    seconds_allowed: float
    updates_in_time: int


@dataclass(frozen=True)
class Played:
    """A finished rehearsal."""

    spec: RunSpec
    kinds: Sequence[str]
    """By UID."""
    all_records: Sequence[Record]
    """The last one only judges and pays the round before it."""
    judging_seconds: float
    """Of one round's probes."""
    sequences: int | None
    """In the data, if they have been counted."""
    obstacle: str | None = None
    """Why no work is tested, if the owner did not ask for that."""

    @property
    def records(self) -> Sequence[Record]:
        return self.all_records[:-1]

    @property
    def miners(self) -> range:
        """The honest UIDs, which come first."""
        return range(self.kinds.count(MINER))

    def entries(self, uid: int) -> list[Entry]:
        return [record.entries[uid] for record in self.records]

    @property
    def honest(self) -> list[Entry]:
        return [entry for uid in self.miners for entry in self.entries(uid)]

    def pay(self, uid: int) -> float:
        """The UID's credit, as a share of the tokens that an honest miner trained on."""
        offered = len(self.records) * self.spec.training.inner_steps * self.spec.step_tokens
        return sum(record.entries[uid].verdict.credit for record in self.all_records) / offered

    @cached_property
    def proof(self) -> Proof:
        probes = [r.entries[uid].finding.probe for r in self.all_records for uid in self.miners]
        found = [each for probe in probes if probe and (each := probe.deviations) is not None]
        deviations = mean(found) if found else None
        firsts = [
            next((r.parent_round for r in self.all_records if r.entries[uid].verdict.credit), 0)
            for uid in self.miners
        ]
        needed = (
            ceil((OPENING_EVIDENCE / deviations) ** 2) if deviations and deviations > 0 else None
        )
        trusted = bool(self.spec.scoring.trusted) or not self.spec.scoring.test_work
        return Proof(trusted, deviations, max(firsts) if all(firsts) else None, needed)

    @property
    def judging(self) -> Judging:
        now, each = self.spec.schedule.round(1), max(self.judging_seconds, 1e-6) / len(self.kinds)
        allowed = BLOCK_SECONDS * (now.offered - now.opens)
        return Judging(each, allowed, int(allowed / each))


def problems_of(played: Played) -> list[str]:
    """Each names what went wrong, and what to change. A sound spec has none."""
    if len(played.kinds) < (least := played.spec.scoring.min_miners):
        return [f"The run waits for {least} miners (scoring.min_miners): pass --miners {least}."]
    checks = _learning, _leaving_out, _proving, _paying, _judging
    return [problem for check in checks for problem in check(played)]


def _learning(played: Played) -> Iterator[str]:
    records, before = played.records, played.spec.genesis.loss
    undone = sum(record.outcome is Outcome.ROLLED_BACK for record in records)
    if 4 * undone >= len(records):
        yield (f"{undone} of {len(records)} rounds raised the loss, and were undone. {_LOWER_RATE}")
    elif (after := records[-1].loss) > before:
        yield (
            f"The held-out loss rose from {before / MICRO:.4f} to {after / MICRO:.4f}. "
            f"{_LOWER_RATE} If the data is small, add more."
        )
    elif after > before * (1 - 1e-4):
        averaged = any(record.accepted for record in records)
        advice = "Raise training.learning_rate." if averaged else "No update was averaged."
        yield f"The held-out loss stayed at {before / MICRO:.4f}. {advice}"


def _leaving_out(played: Played) -> Iterator[str]:
    verdicts = [entry.verdict for entry in played.honest]
    reasons = Counter(v.reason for v in verdicts if v.status is not Status.SUCCESS)
    if 10 * reasons.total() > len(verdicts):
        reason = reasons.most_common(1)[0][0]
        advice = {
            Reason.OVER_CAP: "Raise scoring.max_updates.",
            Reason.UNPROVEN: f"Raise scoring.samples; or, {_TRUST}.",
            Reason.PROBATION: f"Raise scoring.samples; or, {_TRUST}.",
        }.get(reason, _LOWER_RATE)
        # A player that sends nothing has had to drop its work.
        silent = reason is WITHOUT_UPDATE[Presence.TRAINING]
        why = "Their training diverged." if silent else MEANINGS[reason].text
        yield (
            f"{reasons.total()} of {len(verdicts)} honest updates were left out, mostly as "
            f"{reason}. {why} {advice}"
        )


def _proving(played: Played) -> Iterator[str]:
    spec, proof = played.spec, played.proof
    if played.obstacle:
        yield (
            f"{played.obstacle.capitalize()}, so work is not tested, and every claim is paid. "
            f"Add data or change the batches; or, {_TRUST}."
        )
    patience = min(PATIENCE_ROUNDS, spec.rounds)
    needed = proof.rounds_needed or 10**6
    still_to_come = len(played.records) < patience and needed <= patience
    if proof.round or still_to_come or proof.deviations is None:
        return
    per_round = spec.training.inner_steps * spec.training.batch_size
    # Evidence grows with the root of the samples. Twice the bare need leaves room for bad luck.
    samples = ceil(2 * spec.scoring.samples * needed / patience)
    if played.sequences and played.sequences < per_round * len(played.kinds):
        advice = (
            f"The data has only {played.sequences:,} sequences and each miner trains on "
            f"{per_round:,} a round, so nothing sets its own apart. Add data"
        )
    elif samples <= MOST_USEFUL_SAMPLES:
        advice = f"Raise scoring.samples to {max(samples, 2 * spec.scoring.samples)}"
    else:
        advice = "Lower training.batch_size or training.inner_steps, and raise scoring.samples"
    yield (
        f"Honest work was not proven, so it goes unpaid: a round gives {proof.deviations:.1f} "
        f"standard deviations of evidence, and proof takes {PROVEN:g}. {advice}; or, {_TRUST}."
    )


def _paying(played: Played) -> Iterator[str]:
    if not (played.proof.round and played.spec.scoring.test_work):
        return
    pays = [played.pay(uid) for uid in played.miners]
    if min(pays) < 0.9 * max(pays):
        yield (
            f"Equal miners were paid between {min(pays):.0%} and {max(pays):.0%} of their tokens. "
            "Raise scoring.samples."
        )
    for uid, kind in list(enumerate(played.kinds))[len(pays) :]:
        # A cheat that repeats an update has worked for its first round.
        effort = max(CHEATS[kind].effort, 1 / len(played.records))
        if (share := played.pay(uid) / mean(pays)) > 1.1 * effort + 0.5 / len(played.records):
            yield (
                f"The adversary {kind} earned {share:.0%} of an honest miner's pay for "
                f"{effort:.0%} of the compute. Raise scoring.samples."
            )


def _judging(played: Played) -> Iterator[str]:
    if (judging := played.judging).updates_in_time < len(played.kinds):
        yield (
            f"On this machine, judging {len(played.kinds)} updates takes "
            f"{played.judging_seconds:.0f} s, and the schedule allows {judging.seconds_allowed:.0f}"
            " s. Raise schedule.train_blocks, lower scoring.samples, or use a faster device."
        )
