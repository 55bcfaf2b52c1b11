"""Which amendments a record may carry: its parent's, and then the owner's next ones."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from node.protocol.amendments import (
    MAX_AMENDMENTS,
    MAX_TOTAL_BYTES,
    NOTICE_ROUNDS,
    Adopted,
    Amendment,
    Rewind,
    Settings,
)
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.wire import Verify, unseal


def next_amendment(
    run: Run, changes: Settings, round_number: int, rewind: Rewind | None = None
) -> Amendment:
    """What the owner signs, for it to follow the run's amendments."""
    return Amendment(
        run=run.id,
        round=round_number,
        signer=run.spec.owner or "",
        number=len(run.amendments) + 1,
        previous=_last_digest(run, run.amendments),
        changes=changes,
        rewind=rewind,
    )


def _last_digest(run: Run, amendments: Sequence[Adopted]) -> str:
    return amendments[-1].amendment.digest if amendments else run.id


def adopt(run: Run, round_number: int, offered: Iterable[str], verify: Verify) -> Run:
    """The run after a record of this round has taken up these signed amendments.

    Raises Malformed, naming the first one that may not follow.
    """
    for signed in offered:
        wanted = _check(run, run.amendments, signed, verify).round
        adopted = Adopted(signed=signed, holds_from=max(wanted, round_number + NOTICE_ROUNDS))
        try:
            run = run.amended((*run.amendments, adopted))
        except Malformed as error:
            raise Malformed(f"amendment {len(run.amendments) + 1} is void: {error}") from None
    return run


def adoptable(
    run: Run, round_number: int, offers: Iterable[tuple[str, ...]], verify: Verify
) -> tuple[str, ...]:
    """The first of these lists of signed amendments that may follow the run's, if any may."""
    for offered in offers:
        with suppress(Malformed):
            adopt(run, round_number, offered, verify)
            return offered
    return ()


def newly_adopted(parent: Head, record: Record) -> tuple[str, ...]:
    return tuple(each.signed for each in record.amendments[len(parent.run.amendments) :])


def check_adoption(parent: Head, record: Record, verify: Verify) -> None:
    """Raises Malformed unless the record's amendments are exactly what `adopt` gives."""
    earlier = parent.run.amendments
    if record.amendments[: len(earlier)] != earlier:
        raise Malformed("it drops or alters an amendment that its parent carries")
    due = adopt(parent.run, record.round, newly_adopted(parent, record), verify).amendments
    for number, (theirs, ours) in enumerate(zip(record.amendments, due, strict=True), 1):
        if theirs != ours:
            how = "backdated" if theirs.holds_from < ours.holds_from else "postponed"
            raise Malformed(
                f"amendment {number} is {how} to round {theirs.holds_from}: "
                f"it holds from round {ours.holds_from}"
            )


def as_amended_in(run: Run, record: Record, verify: Verify) -> Run:
    """The run with a record's course, checked as far as they can be without its parent."""
    for count, each in enumerate(record.amendments):
        if run.amendments[count : count + 1] != (each,):  # Those were checked before.
            wanted = _check(run, record.amendments[:count], each.signed, verify).round
            if each.holds_from < wanted:
                raise Malformed(f"amendment {count + 1} is backdated to round {each.holds_from}")
    return run.on(record.course)


def _check(run: Run, earlier: Sequence[Adopted], signed: str, verify: Verify) -> Amendment:
    number = len(earlier) + 1
    try:
        body = unseal(Amendment, signed.encode(), verify).body
    except Malformed as error:
        raise Malformed(f"amendment {number} is forged or damaged: {error}") from None
    if body.signer != run.spec.owner:
        raise Malformed(f"amendment {number} is forged: {body.signer} is not the run's owner")
    if body.run != run.id:
        raise Malformed(f"amendment {number} is replayed from run {body.run[:12]}")
    if body.number != number:
        how = "replayed" if body.number < number else "out of order"
        raise Malformed(f"amendment {body.number} is {how}: number {number} comes next")
    if body.previous != _last_digest(run, earlier):
        raise Malformed(f"amendment {number} follows another amendment than the adopted one")
    size = len(signed) + sum(len(each.signed) for each in earlier)
    if number > MAX_AMENDMENTS or size > MAX_TOTAL_BYTES:
        raise Malformed(
            f"a run takes at most {MAX_AMENDMENTS} amendments, of {MAX_TOTAL_BYTES} bytes in all"
        )
    return body
