"""The link to a real node, against a real runtime's metadata, on virtual time."""

import asyncio
import random
from contextlib import closing

import pytest
from bittensor._transport import rpc
from bittensor._transport.errors import RpcPolicyRejection

from node.chain import refusals, storage
from node.chain.connection import Connection
from node.chain.rpc import header_hash
from node.chain.subtensor import SubtensorChain
from node.concurrency import race
from node.devnet.settings import WEIGHTS_RATE_LIMIT, Settings
from node.protocol.commitment import Commitment, Pointer
from node.protocol.errors import ConfigError, NeedsOperator, Pruned, Refused, Unavailable
from node.protocol.schedule import COMMITMENT_BUDGET
from node.protocol.subnet import SubnetSettings
from tests.chain.runtime_node import NEWER_ITEMS, RuntimeNode, error_indices, real_codec, recording
from tests.sim.adapters import SharedChain
from tests.sim.time import VirtualLoop
from tests.support import ZEROS, key

pytestmark = pytest.mark.downloads
POINTER = Pointer(1, ZEROS)
SLOT = Commitment("0" * 16, ZEROS, True, None, "a/b", POINTER, POINTER, POINTER)


@pytest.fixture
def node(tmp_path, monkeypatch):
    random.seed(0)
    shared = SharedChain(0, lag=2)
    shared.run_id = ZEROS
    for uid, stake in enumerate([5, 0, 0, 0]):
        shared.ledger.register(key(uid).hotkey, key("cold").hotkey, stake)
    for _ in range(3):
        shared.seal()
    with closing(shared.ledger):
        yield RuntimeNode(shared, monkeypatch, tmp_path)


def play(node, script, *endpoints):
    """Run `script(chain)` as UID 0, while a block comes every 12 seconds."""

    async def blocks():
        while True:
            await asyncio.sleep(12)
            node.seal()

    async def main():
        async with Connection(endpoints or ["ws://a"]) as connection:
            return await race(blocks(), script(SubtensorChain(connection, 1, ZEROS, key(0))))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


def now():
    return asyncio.get_running_loop().time()


async def me_once_written(chain):
    await chain.connection.wait_for_writes()
    return (await chain.subnet(await chain.head())).neurons[0]


def test_a_recorded_headers_hash_is_computed_right():
    block = recording()["block"]
    assert header_hash(real_codec(), block["raw"]["block"]["header"]) == block["block_hash"]


def test_the_runtime_has_every_item_and_error_that_is_named_and_the_defaults_that_are_assumed():
    codec, named = real_codec(), {}
    for pallet, name, keys in storage.settings_items(1):
        if name not in NEWER_ITEMS:
            entry = codec.storage_entry(pallet, name)
            assert len(entry.param_types) == len(keys)
            named[name] = codec.decode(entry.value_type, entry.default_bytes)
    assumed = Settings().storage()
    for name in ("ActivityCutoffFactorMilli", "CommitRevealWeightsEnabled", "RevealPeriodEpochs"):
        assert named[name] == assumed[name]
    assert (named["MaxSpace"], named["WeightsSetRateLimit"]) == (
        COMMITMENT_BUDGET,
        WEIGHTS_RATE_LIMIT,
    )
    assert codec.constant("Commitments", "MaxFields") == 3
    unknown = {*refusals._REMEDIES, *refusals._PASSES_AT_THE_EPOCH} - error_indices().keys()
    # One is newer than the recording, and the others are the SDK's names for the pool's refusals.
    assert unknown <= {"FreeCommitmentDisabled", "Payment", "StakeAmountTooLow"}


def test_the_settings_are_read_from_the_chain(node):
    changes = {"tempo": 7200, "immunity": 900, "least_weights": 3, "owner": key("cold").hotkey}
    node.ledger.change(commit_reveal=True, **changes)
    assert play(node, lambda chain: chain.settings()) == SubnetSettings(
        **changes,
        next_epoch=7200,
        finality_lag=2,
        commitment_budget=3100,
        commitments_burn=False,
        activity_cutoff=100_000,
        weights_rate_limit=100,
        reveal_epochs=1,
    )


def test_a_commitment_is_signed_written_and_read_back(node):
    async def script(chain):
        await chain.commit(SLOT.encode())
        return await me_once_written(chain)

    me = play(node, script)
    assert (me.hotkey, me.coldkey, me.stake, me.permit) == (
        key(0).hotkey,
        key("cold").hotkey,
        5,
        True,
    )
    assert (me.commitment, me.commitment_block, me.registered) == (SLOT, 4, 1)


@pytest.mark.parametrize("commit_reveal", [False, True])
@pytest.mark.parametrize("least_weights", [1, 4])
def test_weights_are_set_and_paid(node, commit_reveal, least_weights):
    node.ledger.change(commit_reveal=commit_reveal, least_weights=least_weights)
    wanted = pytest.approx({1: 0.25, 3: 0.75}, abs=1e-4)

    async def script(chain):
        await chain.wait(100)
        assert await chain.set_weights({1: 0.25, 3: 0.75}) == wanted
        assert await chain.weights(0) == ({} if commit_reveal else wanted)
        await chain.wait(720)
        assert await chain.weights(0) == wanted
        emissions = list((await chain.emissions()).values())
        assert {uid: 360 * emissions[uid] for uid in (1, 3)} == wanted
        return (await chain.subnet(720)).neurons

    assert {n.uid: n.incentive for n in play(node, script) if n.incentive} == wanted


def test_a_call_that_fails_in_its_block_is_sorted_and_keeps_the_runtimes_words(node):
    async def script(chain):
        await chain.wait(100)
        miner = SubtensorChain(chain.connection, 1, ZEROS, key(1))
        with pytest.raises(NeedsOperator, match=r"NeuronNoValidatorPermit: .*permit.* Stake more"):
            await miner.set_weights({2: 1})
        for _ in range(8):
            await chain.commit(bytes(384))
        with pytest.raises(Refused, match=r"SpaceLimitExceeded: .* next epoch") as caught:
            await chain.commit(bytes(384))
        assert not isinstance(caught.value, NeedsOperator)
        await chain.wait(300)
        with pytest.raises(Pruned):
            await chain.subnet(10)
        with pytest.raises(ConfigError, match="subnet 9 does not exist"):
            await SubtensorChain(chain.connection, 9, ZEROS).subnet(300)

    play(node, script)
    assert node.dials == {"a": 1}


def test_following_the_blocks_and_their_hashes_costs_no_requests(node):
    async def script(chain):
        await chain.wait(2)
        before = node.requests["a"].total()
        for block in range(3, 200):
            await asyncio.gather(chain.wait(block), chain.connection.reached(block))
            assert await chain.head() == await chain.head(fresh=True) == block
            assert await chain.block_hash(block) == node.answer(
                next(iter(node.followers)), "chain_getBlockHash", [block]
            ).removeprefix("0x")
        assert node.requests["a"].total() == before

    play(node, script)


@pytest.mark.parametrize(
    "method",
    [
        *("state_call", "state_queryStorageAt", "chain_subscribeFinalizedHeads"),
        *("account_nextIndex", "author_submitAndWatchExtrinsic"),
        *("chain_getBlock", "state_getStorageAt"),
    ],
)
def test_a_rate_limit_is_waited_out_as_told_and_harms_no_write(node, method):
    sent, refused = [], []

    def refuse(_, asked):
        sent.append(now())
        if asked == method and len(refused) < 2:
            refused.append(now())
            return 7

    async def script(chain):
        await asyncio.gather(chain.commit(SLOT.encode()), chain.subnet(1))
        return await me_once_written(chain)

    node.refuse = refuse
    assert play(node, script).commitment == SLOT
    assert len(refused) == 2 and not any(0 < later - at < 7 for at in refused for later in sent)
    assert node.dials == {"a": 1} and node.ledger.nonce(key(0).hotkey) == 1


def test_a_long_refusal_moves_reads_to_the_fallback_and_the_write_in_flight_still_succeeds(node):
    async def script(chain):
        writing = asyncio.ensure_future(chain.commit(SLOT.encode()))
        await asyncio.sleep(1)
        until = now() + 300
        node.refuse = lambda name, _: max(0, until - now()) if name == "a" else 0
        with pytest.raises(Unavailable, match=r"ws://a: it asks us to wait.*rate limit") as caught:
            await chain.subnet(1)
        assert caught.value.retry_after >= 300
        assert (await me_once_written(chain)).commitment == SLOT and now() < until
        await writing

    play(node, script, "ws://a", "ws://b")


@pytest.mark.parametrize(("status", "lasting"), [(429, False), (403, True)])
def test_a_refused_handshake_is_waited_out_or_needs_the_operator(
    node, monkeypatch, status, lasting
):
    accept, dialled = rpc._default_connect, []

    async def connect(url):
        dialled.append(now())
        if len(dialled) == 1:
            raise RpcPolicyRejection(
                f"not now (HTTP {status})", status_code=status, retry_after="20"
            )
        return await accept(url)

    monkeypatch.setattr(rpc, "_default_connect", connect)
    if lasting:
        with pytest.raises(NeedsOperator, match=r"ws://a: not now .* Check network"):
            play(node, lambda chain: chain.head())
    else:
        assert play(node, lambda chain: chain.head()) >= 1 and dialled[1] - dialled[0] >= 20


@pytest.mark.parametrize("moment", ["account_nextIndex", "author_submitAndWatchExtrinsic"])
def test_a_cancelled_write_does_not_harm_the_next(node, moment):
    async def script(chain):
        cancelled = asyncio.ensure_future(chain.commit(b"old"))
        node.refuse = lambda _, method: method == moment and cancelled.cancel() and 0
        await asyncio.wait([cancelled])
        assert cancelled.cancelled()
        await chain.commit(SLOT.encode())
        return await me_once_written(chain)

    assert play(node, script).commitment == SLOT


def test_writes_at_once_and_from_another_process_all_land(node):
    async def script(chain):
        async with Connection(["ws://b"]) as connection:
            other = SubtensorChain(connection, 1, ZEROS, key(0))
            await asyncio.gather(chain.head(), other.head())
            await chain.commit(b"1")
            await other.commit(b"2")
            await asyncio.gather(chain.commit(b"3"), chain.commit(b"4"), other.commit(b"5"))

    play(node, script)
    assert node.ledger.nonce(key(0).hotkey) == 5
    submitted = sum(sent["author_submitAndWatchExtrinsic"] for sent in node.requests.values())
    assert submitted > 5, "no two writes took the same nonce, so the test shows too little"


def test_a_subscription_that_dies_silently_or_breaks_is_opened_again(node):
    async def script(chain):
        await chain.wait(2)
        node.followers.clear()
        await chain.wait(30)
        (socket,) = node.followers
        socket.inbox.put_nowait(ConnectionError("reset"))
        await chain.wait(40)
        return now()

    assert play(node, script) == pytest.approx(39 * 12, abs=1) and node.dials == {"a": 3}
