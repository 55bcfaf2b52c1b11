"""Whom the nodes of a private run answer, and what they tell others."""

from functools import partial

import pytest

from node.observe.events import Applied
from node.protocol.calls import Method, Reply, Request, key_to, pack, unpack
from tests.sim.owner import KEY, Owner
from tests.sim.world import cast


async def answer(w, caller, callee, key):
    """The error, or else the record, when the caller asks for the newest one."""
    hotkey = caller.key.hotkey
    peer = w.chain.subnet(w.chain.final).by_hotkey[hotkey].commitment.peer
    digest = callee.participant.follower.head.digest
    request = Request(method=Method.DOCUMENT, sender=hotkey, digest=digest, key=key)
    reply, record = unpack(Reply, await callee.participant.service.handle(peer, pack(request)))
    return reply.error or record


@pytest.mark.parametrize("public", [None, True])
def test_a_private_run_is_served_neither_to_strangers_nor_to_the_blocked(world, public):
    w = world("validator", "miner", "miner", rounds=5, owner=KEY.hotkey, public=public)
    validator, blocked, miner = w.actors
    own = {actor.name: key_to(w.run.id, actor.key.hotkey) for actor in w.actors}
    answers = {}

    async def script():
        Owner(w).amend({"blocked": [blocked.key.hotkey]})
        w.start()
        while not any(event.round == 3 for event in validator.seen(Applied)):
            await w.chain.reached(w.chain.final + 1)
        answers["invited"] = await answer(w, miner, validator, own[miner.name])
        answers["stranger"] = await answer(w, miner, validator, None)
        answers["copier"] = await answer(w, miner, validator, own[validator.name])
        answers["blocked"] = await answer(w, blocked, validator, own[blocked.name])

    w.play(script())
    served = [who for who, got in answers.items() if isinstance(got, bytes)]
    assert served == (list(answers) if public else ["invited"])
    assert public or ("know its id" in answers["stranger"] and "blocked" in answers["blocked"])


def test_a_miner_tells_the_runs_id_to_no_other_miner_unasked(world):
    actors = cast("validator", "miner", "miner")
    actors[1].config = {"p2p": {"inbound": False}}
    w, heard = world(*actors, rounds=2), []

    async def noting(real, request, payload):
        heard.append((request.method, pack(request, payload)))
        return await real(request, payload)

    async def script():
        w.start()
        while not actors[2].participant:
            await w.chain.reached(w.chain.final + 1)
        handlers = actors[2].participant.service.handlers
        handlers |= {method: partial(noting, real) for method, real in handlers.items()}
        await w.finished(3)

    w.play(script())
    assert Method.HEARTBEAT in dict(heard)
    assert not [raw for _, raw in heard if w.run.id.encode() in raw]
