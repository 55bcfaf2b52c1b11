"""The chain adapter against a real subtensor node. docs/development.md says how to run it."""

import os
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from node.chain.connection import Connection
from node.chain.keys import Key
from node.chain.subtensor import SubtensorChain
from node.protocol.commitment import Commitment, Pointer
from node.protocol.rewards import same_weights
from tests.support import ZEROS


@pytest.mark.localnet
async def test_a_commitment_and_weights_are_written_and_read_back():
    endpoint, netuid = os.environ["SUBTENSOR_LOCALNET"], int(os.environ["SUBTENSOR_NETUID"])
    assert urlsplit(endpoint).hostname in ("127.0.0.1", "localhost"), (
        "this test writes to the chain"
    )
    key = Key.load(Path(os.environ["SUBTENSOR_HOTKEY"]).expanduser())
    pointer = Pointer(1, secrets.token_hex(32))  # Unlike what an earlier run of the test left.
    slot = Commitment(ZEROS[:16], ZEROS, True, None, "a/b", pointer, pointer, pointer)
    async with Connection([endpoint]) as connection:
        chain = SubtensorChain(connection, netuid, ZEROS, key)

        async def me_when(condition):
            for _ in range(30):
                await chain.wait(block := await chain.head(fresh=True) + 1)
                if condition(me := (await chain.subnet(block)).by_hotkey[key.hotkey]):
                    return me
            raise AssertionError("the write did not show in 30 blocks")

        await chain.commit(slot.encode())
        me, rules = await me_when(lambda me: me.commitment == slot), await chain.settings()
        await chain.wait(me.weights_block + rules.weights_rate_limit)
        expected = await chain.set_weights({me.uid: 1.0})
        await me_when(lambda now: now.weights_block > me.weights_block)
        assert rules.reveal_epochs or same_weights(expected, await chain.weights(me.uid))
