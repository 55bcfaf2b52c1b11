"""Checks one downloaded checkpoint against its record."""

from collections.abc import Callable
from pathlib import Path

from node.chain.keys import verify
from node.protocol.errors import Malformed, printable
from node.protocol.head import Head
from node.protocol.messages import steps_in
from node.protocol.run import tag
from node.protocol.wire import canonical, unseal
from node.results.finding_runs import require_run
from node.results.published import read_record, require_parent
from node.results.replay import require_pieces
from node.store import checkpoint, history
from node.store.checkpoint import Contents, read_part
from node.store.files import digest_file

Say = Callable[[str], None]


def audit_checkpoint(
    folder: Path, say: Say, run_id: str | None = None, agreed: bool = False
) -> Head:
    """Raises Malformed with the first thing that does not hold. `agreed` rules out a miner's."""
    run = checkpoint.read_run(folder)
    require_run(run, run_id)
    head, contents = Head(run), None
    if (folder / checkpoint.CONTENTS).exists() or (folder / checkpoint.RECORD).exists():
        contents = unseal(Contents, read_part(folder, checkpoint.CONTENTS), verify).body
        if contents.run != run.id:
            raise Malformed(f"{checkpoint.RUN} is not the run spec that the publisher signed for")
        if contents.round:
            head = Head(run, read_record(read_part(folder, checkpoint.RECORD), run, contents.round))
    claim = contents.claim if contents and not agreed else None
    say(f"checkpoint {tag(run.id, head.round, steps_in(claim or ()))} of run {run.id}")
    if head.record:
        _check_signer(head, say)

    config = checkpoint.read_config(folder)
    for key, expected in head.metadata(claim).items():
        if canonical(found := config.get(key)) != canonical(expected):
            raise Malformed(f"{checkpoint.CONFIG}: {_difference(key, found, expected)}")
    checkpoint.check_pinned(folder, run)
    say("config.json agrees with the record, and the model and tokenizer are the run's")
    if claim is None:
        checkpoint.read_state(folder, head)
        say(f"the weights are the agreed state {head.state[:12]}, bit for bit")
    else:
        say("not checked: these are one miner's own weights, for which no record vouches")
    if contents:
        for name, expected in contents.files.items():
            if not (folder / name).is_file() or digest_file(folder / name) != expected:
                raise Malformed(f"{name} is not the file that its publisher signed")
        say(f"all {len(contents.files)} files are as {contents.signer} signed them")
    _check_history(folder, head)
    return head


def _check_signer(head: Head, say: Say) -> None:
    assert head.record
    signer, rules = head.record.signer, head.run.spec_in(head.round).validators
    if not head.record.body.entry(signer) or (rules.allowed and signer not in rules.allowed):
        raise Malformed(f"the record is signed by {signer}, who cannot validate this run")
    is_first = signer in rules.first
    known = "one of the run's first validators" if is_first else "whom the run spec does not name"
    say(f"record {head.digest[:12]} is signed by {signer}, {known}")


def _difference(key: str, found: object, expected: object) -> str:
    if isinstance(found, dict) and isinstance(expected, dict):
        uid = next(
            uid
            for uid in (*expected, *found)
            if uid not in expected or found.get(uid) != expected[uid]
        )
        key, found, expected = f"{key}[{uid}]", found.get(uid), expected.get(uid)
    return printable(f"{key} is {found}, but the record says {expected}")


def _check_history(folder: Path, head: Head) -> None:
    """Check the earlier rounds' files too, which a download of a whole repo holds."""
    run, child, number = head.run, None, head.round
    while number and (path := folder / history.path(run.id, number, history.RECORD)).exists():
        record = read_record(path.read_bytes(), run, number)
        if child:
            require_parent(child, Head(run, record).pointer)
        elif record.digest != head.digest:
            raise Malformed(f"{path} is not the checkpoint's record")
        if (bundle := folder / history.path(run.id, number, history.AGGREGATE)).exists():
            require_pieces(
                history.Bundle(bundle), record.body.aggregate, f"round {number}'s aggregate"
            )
        child, number = record.body, record.body.parent_round
