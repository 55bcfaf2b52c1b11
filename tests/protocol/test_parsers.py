"""Whatever a stranger sends, a parser returns a valid value or raises Malformed."""

import json
from ipaddress import ip_address
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from node.chain.keys import verify
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.commitment import MAX_BYTES, REPO_PATTERN, Address, Commitment, Pointer
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.messages import Attestation, Heartbeat, Manifest, Presence, Receipt, Stretch
from node.protocol.record import Record
from node.protocol.reports import Report, Sighting, TrialReport
from node.protocol.run import Run
from node.protocol.wire import MAX_DOCUMENT_BYTES, canonical, seal, unseal
from tests.support import ZEROS, decide, key, make_run, probed

STAMP = {"run": ZEROS, "round": 1, "signer": key(1).hotkey}
DOCUMENTS = [
    Manifest(**STAMP, parent=ZEROS, claim=(Stretch(block=1, steps=2),), pieces=(ZEROS,)),
    Heartbeat(**STAMP, presence=Presence.TRAINING, accusations=("x",)),
    Receipt(**STAMP, manifest=ZEROS),
    Attestation(**STAMP, record=ZEROS, index=0, piece=ZEROS),
    Report(**STAMP, parent=ZEROS, sightings=(Sighting(uid=1, holds=True, probe=probed(1).probe),)),
    TrialReport(**STAMP, state=ZEROS, loss=1, rise=-1, source_losses={"a": 1}),
]
POINTER = Pointer(7, "ab" * 32)
FULL = Commitment(
    "00" * 8, ZEROS, True, Address(ip_address("::1"), 9), "a" * 41 + "/" + "b" * 42, *[POINTER] * 3
)
PARSERS = {
    **{
        d.kind: (seal(d, key(1)).raw, lambda raw, d=d: unseal(type(d), raw, None))
        for d in DOCUMENTS
    },
    "record": (
        decide(Head(make_run()), [probed(0)]).record.raw,
        lambda raw: unseal(Record, raw, None),
    ),
    "signature": (seal(DOCUMENTS[2], key(1)).raw, lambda raw: unseal(Receipt, raw, verify)),
    "run": (make_run().raw, Run.read),
    "request": (
        pack(Request(method=Method.PUT, sender=key(1).hotkey), b"x"),
        lambda raw: unpack(Request, raw),
    ),
    "reply": (pack(Reply(error="no")), lambda raw: unpack(Reply, raw)),
    "commitment": (FULL.encode(), Commitment.decode),
}
SPLICES = [
    b"NaN",
    b"1e999",
    b"-1",
    b"9" * 5000,
    b'"\\ud800"',
    b"[" * 3000,
    b"null",
    b"true",
    b"\xff",
    b"",
]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
digests = st.binary(min_size=32, max_size=32).map(bytes.hex)
pointers = st.none() | st.builds(Pointer, st.integers(0, 2**32 - 1), digests)


@pytest.mark.parametrize("name", PARSERS)
def test_fuzzing_raises_nothing_but_malformed(name):
    valid, parse = PARSERS[name]
    parse(valid)
    random, refused = Random(name), 0
    for _ in range(3000):
        raw = valid
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(raw) + 1)
            splice = random.choice([random.randbytes(random.randint(0, 3)), random.choice(SPLICES)])
            raw = raw[:at] + splice + raw[at + random.choice([0, 1, 2, 9, 9999]) :]
        try:
            parse(raw)
        except Malformed:
            refused += 1
    assert refused > 1000


def near_misses(value):
    """The value itself, other valid ones, and spellings that a lenient parser would convert."""
    if isinstance(value, int):
        return [value, value + 1, float(value), str(value), bool(value)]
    return [value, [value], *([value[::-1], f" {value}"] if isinstance(value, str) else [[]])]


def survives_a_lenient_reading(model, body):
    try:
        read = model.model_validate(body)  # A field that is left out at its default may be there.
        return canonical(body | read.model_dump(mode="json")) == canonical(body)
    except ValidationError:
        return False


@pytest.mark.parametrize(
    "document", [*DOCUMENTS, decide(Head(make_run()), [probed(0)]).record.body]
)
@given(data=st.data())
def test_a_document_parses_exactly_if_it_means_what_its_bytes_say(document, data):
    envelope = json.loads(seal(document, key("v")).raw)
    body = envelope["body"]
    field = data.draw(st.sampled_from(sorted(body.keys() - {"format"})))
    body[field] = data.draw(st.sampled_from(near_misses(body[field])) | JSON)
    if survives_a_lenient_reading(type(document), body):
        assert unseal(type(document), canonical(envelope), None).body == document.model_validate(
            body
        )
    else:
        with pytest.raises(Malformed):
            unseal(type(document), canonical(envelope), None)


@given(
    st.builds(
        Commitment,
        st.binary(min_size=8, max_size=8).map(bytes.hex),
        digests,
        st.booleans(),
        st.none() | st.builds(Address, st.ip_addresses(), st.integers(0, 65535)),
        st.just("") | st.from_regex(REPO_PATTERN, fullmatch=True),
        pointers,
        pointers,
        pointers,
    )
)
def test_a_commitment_round_trips_within_its_size(commitment):
    assert Commitment.decode(commitment.encode()) == commitment
    assert len(commitment.encode()) <= len(FULL.encode()) <= MAX_BYTES


def test_deep_and_large_documents_are_refused():
    with pytest.raises(Malformed, match="recursion limit"):
        unseal(Manifest, b'{"body":{"a":%s,"signature":"%s"}' % (b"[" * 300, b"0" * 128), verify)
    with pytest.raises(Malformed, match="size limit"):
        unseal(Manifest, b" " * (MAX_DOCUMENT_BYTES + 1), verify)
    with pytest.raises(Malformed, match="size limit"):
        unseal(Heartbeat, b" " * 20_000, verify)


def test_a_record_has_one_digest_whichever_of_its_validators_signs_it():
    record = decide(Head(make_run()), [probed(0)]).record.body
    panel = record.panel.model_copy(update={"validators": (key(1).hotkey, key(2).hotkey)})
    record = record.model_copy(update={"panel": panel})
    first, second = (unseal(Record, seal(record, key(name)).raw, verify) for name in (1, 2))
    assert first.digest == second.digest and second.signer == key(2).hotkey
    with pytest.raises(Malformed, match="cannot validate"):
        unseal(Record, seal(record, key(3)).raw, verify)
    with pytest.raises(Malformed, match="not signed by"):
        unseal(Record, first.raw[:-50] + second.raw[-50:], verify)
