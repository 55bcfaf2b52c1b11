"""An audit replays a steered run, and fails if a validator has tampered with an amendment."""

import asyncio
from copy import deepcopy

import pytest

from node.chain.keys import verify
from node.data.opening import DataAccess
from node.protocol.amendments import Adopted
from node.protocol.errors import Malformed
from node.protocol.record import Record
from node.protocol.wire import seal, unseal
from node.results.audit_run import Audit
from node.results.published import Published
from node.store import history
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.owner import KEY, Owner
from tests.sim.world import World, cast
from tests.support import key


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    """Round 1 adopts two amendments, and round 2 a third, which it asks to hold too soon."""
    folder, actors = tmp_path_factory.mktemp("steered"), cast("validator", "miner")
    w = World(folder, 0, actors, owner=KEY.hotkey, rounds=3)
    owner = Owner(w)

    async def script():
        owner.amend({"exchange.outer_momentum": 0.2, "schedule.train_blocks": 50})
        owner.amend({"rounds": 5}, at=4)
        w.start()
        await w.chain.reached(w.round(2).opens + 5)
        owner.amend({"training.learning_rate": 0.02}, at=1)
        await w.finished(7)

    w.play(script())
    return w


def audit(w, scratch, number=None, tamper=None):
    """What the audit says, once the validator has signed another record for this round."""
    repos, validator, said = deepcopy(w.repos), w.actors[0], []
    files = repos[repo := f"{validator.name}/model"]["main"]
    if tamper:
        place = history.path(w.run.id, number, history.RECORD)
        record = unseal(Record, files[place], verify).body
        forged = record.model_copy(update={"amendments": tuple(tamper(*record.amendments))})
        files[place] = seal(forged, validator.key).raw

    async def replay():
        published = Published(SimHub(repos, Link()), w.run.amended(()), scratch)
        await published.add([repo])
        await Audit(published, said.append).replay(DataAccess(None, None))

    asyncio.run(replay())
    return "\n".join(said)


def signed_again(adopted, signer=KEY, **changes):
    body = adopted.amendment.body.model_copy(update={"signer": signer.hotkey, **changes})
    return Adopted(signed=seal(body, signer).raw.decode(), holds_from=adopted.holds_from)


def edited(adopted):
    return adopted.model_copy(update={"signed": adopted.signed.replace('rounds":5', 'rounds":9')})


def moved(adopted, holds_from):
    return adopted.model_copy(update={"holds_from": holds_from})


def test_the_audit_passes_over_a_steered_run(steered, tmp_path):
    said = audit(steered, tmp_path)
    assert "6 records are signed" in said and "3 amendments are the owner's" in said
    assert [each.holds_from for each in steered.run.amendments] == [3, 4, 4]


TAMPERINGS = {
    "2 is forged: 5": (1, lambda a, b: [a, signed_again(b, key("stranger"))]),
    "2 is forged or damaged": (1, lambda a, b: [a, edited(b)]),
    "2 is replayed from run": (1, lambda a, b: [a, signed_again(b, run="1" * 64)]),
    "1 is replayed: number 3": (1, lambda a, b: [a, b, a]),
    "2 is out of order": (1, lambda a, b: [b, a]),
    "2 follows another amendment": (1, lambda a, b: [signed_again(a, round=1), b]),
    "2 is backdated to round 3": (1, lambda a, b: [a, moved(b, 3)]),
    "3 is backdated to round 3": (2, lambda a, b, c: [a, b, moved(c, 3)]),
    "3 is postponed": (2, lambda a, b, c: [a, b, moved(c, 5)]),
    "drops or alters": (3, lambda a, b, c: [a, b]),
    "alters an amendment": (3, lambda a, b, c: [moved(a, 2), b, c]),
    "seed cannot be amended": (1, lambda a, b: [a, signed_again(b, changes={"seed": 1})]),
}


@pytest.mark.parametrize("cause", TAMPERINGS)
def test_the_audit_names_what_is_wrong_with_an_amendment(steered, tmp_path, cause):
    number, tamper = TAMPERINGS[cause]
    with pytest.raises(Malformed, match=f"round {number}.*{cause}"):
        audit(steered, tmp_path, number, tamper)
