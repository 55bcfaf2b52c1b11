import json

import pytest

from node.chain.keys import verify
from node.old_formats.reading import read_run
from node.protocol.calls import Method, Request, pack, unpack
from node.protocol.draws import draw, sample
from node.protocol.errors import Malformed, Outdated, printable
from node.protocol.messages import Heartbeat, Presence, Receipt
from node.protocol.run import Run
from node.protocol.wire import canonical, seal, unseal
from tests.support import ZEROS, key, make_run

BEAT = Heartbeat(run=ZEROS, round=3, signer=key(1).hotkey, presence=Presence.PAUSED)


def test_a_digest_does_not_depend_on_the_randomized_signature():
    first, second = seal(BEAT, key(1)), seal(BEAT, key(1))
    assert first.raw != second.raw
    assert unseal(Heartbeat, first.raw, verify).digest == second.digest


def test_no_byte_of_a_signed_document_can_change():
    raw = seal(BEAT, key(1)).raw
    for index in range(len(raw)):
        with pytest.raises(Malformed):
            unseal(Heartbeat, raw[:index] + bytes([raw[index] ^ 1]) + raw[index + 1 :], verify)


def test_another_spelling_of_the_same_json_is_refused():
    spaced = json.dumps(json.loads(seal(BEAT, key(1)).raw)).encode()
    with pytest.raises(Malformed, match="canonical"):
        unseal(Heartbeat, spaced, verify)


def test_a_signature_by_someone_else_is_refused():
    with pytest.raises(Malformed, match="not signed by"):
        unseal(Heartbeat, seal(BEAT, key(2)).raw, verify)


def test_a_signature_counts_for_one_kind_of_document():
    class Twin(Receipt):
        kind = "twin"

    receipt = Receipt(run=ZEROS, round=1, signer=key(1).hotkey, manifest=ZEROS)
    with pytest.raises(Malformed, match="not signed by"):
        unseal(Twin, seal(receipt, key(1)).raw, verify)


@pytest.mark.parametrize(
    "read",
    [
        lambda: unseal(Heartbeat, seal(BEAT.model_copy(update={"format": 2}), key(1)).raw, verify),
        lambda: unpack(Request, b'{"format":2,"something":"new"}\n'),
    ],
)
def test_a_newer_format_says_who_must_upgrade(read):
    with pytest.raises(Outdated, match="the node that reads only format 1 must upgrade"):
        read()


@pytest.mark.parametrize(
    ("raw", "cause"),
    [(b'{"format":4}', "reads only format 3"), (b'{"format":3,"protocol":4}', "up to protocol 3")],
)
def test_a_newer_run_says_who_must_upgrade(raw, cause):
    with pytest.raises(Outdated, match=f"{cause} must upgrade"):
        Run.read(raw)


def test_a_run_keeps_its_id_when_a_spec_leaves_out_a_field_that_has_a_default():
    fields = json.loads(make_run().raw)
    del fields["scoring"]["strikes"]
    older = Run.read(canonical(fields))
    assert read_run(older.raw, older.id).spec.scoring.strikes == 3
    with pytest.raises(Malformed, match="not of"):
        read_run(older.raw, make_run().id)


def test_a_payload_may_hold_newlines():
    request = Request(method=Method.PUT, sender=key(1).hotkey)
    assert unpack(Request, pack(request, b"\n\0\n")) == (request, b"\n\0\n")


def test_draws_never_change():
    assert [draw(1000, "a", n) for n in range(3)] == [696, 830, 733]


def test_a_sample_is_distinct_and_stops_when_nothing_is_left():
    assert sorted(sample(10, 6, "x", without=[0, 5])) == [1, 2, 3, 4]


def test_text_from_strangers_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\nb") == "a [2J b"
    assert len(printable("x" * 9999)) == 303
