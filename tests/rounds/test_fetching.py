"""Whom the fetcher blames when what it is given is of no use."""

import pytest

from node.chain.keys import verify
from node.observe.events import Applied
from node.peers.fetcher import Fetcher
from node.protocol.calls import Method, Reply
from node.protocol.errors import Unavailable
from node.protocol.messages import Manifest
from node.protocol.wire import digest_of
from tests.support import when


def test_a_holder_is_blamed_only_for_bytes_that_miss_their_digest(world):
    w = world("validator", "miner", "idle", rounds=2)
    holder, _, client = w.actors
    holders, huge = [holder.key.hotkey], bytes(100_000)

    async def other_bytes(request, payload):
        return Reply(), b"other"

    async def script():
        w.start()
        record = (await when(w, client, Applied)).record
        holder.adapters.database.add_pieces([huge], 1)
        fetcher = Fetcher(w.run, client.participant.peers, client.adapters.database, verify)
        with pytest.raises(Unavailable, match=r"[mM]anifest"):
            await fetcher.document(Manifest, record, holders)
        with pytest.raises(Unavailable, match="larger than any piece"):
            await fetcher.store_pieces([digest_of(huge)], holders, 1)
        assert holder.key.hotkey not in fetcher.failed

        holder.participant.service.handlers[Method.DOCUMENT] = other_bytes
        with pytest.raises(Unavailable, match="another manifest"):
            await fetcher.document(Manifest, record, holders)
        assert holder.key.hotkey in fetcher.failed

    w.play(script())
