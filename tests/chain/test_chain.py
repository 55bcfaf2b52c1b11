"""The chain adapter on a devnet, over a real socket."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from bittensor import Wallet, sp_core

from node.chain.calls import commitment_call
from node.chain.connection import Connection
from node.chain.devnet import call_message
from node.chain.keys import Key, verify
from node.chain.subtensor import SubtensorChain
from node.devnet.rate_limit import RateLimit
from node.devnet.server import register, swap
from node.devnet.tokens import Tokens
from node.protocol.commitment import Commitment, Pointer
from node.protocol.errors import ConfigError, Pruned, Refused, Unavailable
from tests.support import ZEROS, key

SLOT = Commitment(
    "0" * 16,
    "ab" * 32,
    repo="a/b",
    submission=Pointer(1, ZEROS),
    vote=Pointer(2, ZEROS),
    decided=Pointer(1, ZEROS),
)


@pytest.fixture
def joined(devnet):
    @asynccontextmanager
    async def join(**options):
        async with devnet(**options) as (address, tokens), Connection([address]) as connection:
            for uid, stake in enumerate([5, 0, 0]):
                await register(connection, tokens, key(uid).hotkey, stake)
            await connection.wait_for_writes()
            yield SubtensorChain(connection, 1, ZEROS, key(0)), address

    return join


async def test_a_commitment_shows_once_its_block_is_final_and_survives_a_restart(joined):
    async with joined() as (chain, _):
        await chain.commit(SLOT.encode())
        before = await chain.subnet(1)
    async with joined() as (chain, _):
        neuron = (await chain.subnet(4)).neurons[0]
        assert await chain.subnet(1) == before
        assert (await chain.subnet(3)).neurons[0].commitment is None
    assert before.neurons[0].commitment is None
    assert (neuron.commitment, neuron.commitment_block, neuron.stake, neuron.permit) == (
        SLOT,
        4,
        5 * 10**9,
        True,
    )


async def test_the_commitment_budget_is_enforced_per_epoch(joined):
    async with joined() as (chain, _):
        for _ in range(31):
            await chain.commit(b"x")
        with pytest.raises(Refused, match="SpaceLimitExceeded"):
            await chain.commit(b"x")
        await chain.wait(360)
        await chain.commit(b"x")
        with pytest.raises(Refused, match="TooManyFields"):
            await chain.commit(b"x" * 385)


async def test_weights_need_a_permit_keep_the_rate_limit_and_read_back(joined):
    wanted = pytest.approx({1: 0.25, 2: 0.75}, abs=1e-4)
    async with joined(settings={"commit_reveal": False}) as (chain, _):
        with pytest.raises(Refused, match="SettingWeightsTooFast"):
            await chain.set_weights({1: 1})
        await chain.wait(1 + (await chain.settings()).weights_rate_limit)
        with pytest.raises(Refused, match="Permit"):
            await SubtensorChain(chain.connection, 1, ZEROS, key(1)).set_weights({2: 1})
        assert await chain.set_weights({1: 0.25, 2: 0.75}) == wanted
        await chain.wait(102)
        assert await chain.weights(0) == wanted


async def test_old_state_is_pruned_but_old_hashes_are_not(joined):
    async with joined() as (chain, _):
        await chain.wait(300)
        with pytest.raises(Pruned):
            await chain.subnet(44)
        assert len((await chain.subnet(45)).neurons) == 3
        assert await chain.block_hash(1) != await chain.block_hash(2)
        with pytest.raises(ConfigError, match="subnet 9 does not exist"):
            await SubtensorChain(chain.connection, 9, ZEROS).subnet(300)


async def test_the_devnet_takes_only_signed_fresh_writes_from_registered_hotkeys(joined):
    async with joined() as (chain, _):

        async def ask(*request):
            return await chain.connection.call(lambda link: link.socket.ask(*request))

        call = list(commitment_call(1, b"x"))
        message = call_message(await ask("block_hash", 0), call, 0)

        async def submit(sender, signer):
            await ask("write", key(sender).hotkey, call, 0, key(signer).sign(message).hex())

        for sender, signer, cause in ((0, 1, "bad signature"), (9, 9, "NotRegistered")):
            with pytest.raises(Refused, match=cause):
                await submit(sender, signer)
        await submit(0, 0)
        with pytest.raises(Refused, match="used nonce"):
            await submit(0, 0)
        with pytest.raises(Refused, match="token"):
            await register(chain.connection, Tokens("guess"), key(9).hotkey)


async def test_an_on_demand_chain_waits_for_every_client_but_not_for_one_that_left(joined):
    async with joined() as (chain, address):
        async with Connection([address]) as busy:
            await busy.head()
            waiting = asyncio.ensure_future(chain.wait(9))
            await busy.wait(3)
            assert [await busy.head(fresh=True) for _ in range(50)] == [3] * 50
        await waiting
        assert await chain.head(fresh=True) == 9


async def test_the_devnets_rate_limit_is_shared_by_an_address_and_waited_out(joined, monkeypatch):
    delays, delay = [], RateLimit.delay

    async def noted(*arguments):
        delays.append(await delay(*arguments))
        return delays[-1]

    monkeypatch.setattr(RateLimit, "delay", noted)

    async def write(address, uid):
        async with Connection([address]) as connection:
            for _ in range(15):
                await SubtensorChain(connection, 1, ZEROS, key(uid)).commit(SLOT.encode())

    async with joined(rate_limit=40) as (chain, address):
        while not any(delays):
            await asyncio.gather(*(chain.weights(0) for _ in range(20)))
        await asyncio.gather(write(address, 1), write(address, 2))
        await chain.connection.wait_for_writes()
        neurons = (await chain.subnet(await chain.head())).neurons
    assert [neuron.commitment for neuron in neurons] == [None, SLOT, SLOT]


async def test_only_the_host_can_swap_a_hotkey(devnet):
    async with devnet() as (address, tokens), Connection([address]) as connection:
        await register(connection, tokens, key(0).hotkey)
        with pytest.raises(Refused, match="token"):
            await swap(connection, Tokens("guess"), key(0).hotkey, key(1).hotkey)
        assert await swap(connection, tokens, key(0).hotkey, key(1).hotkey) == 0
        await connection.wait_for_writes()
        subnet = await SubtensorChain(connection, 1, ZEROS).subnet(await connection.head())
    assert list(subnet.by_hotkey) == [key(1).hotkey]


@pytest.mark.parametrize("seconds", [None, 0.02])
async def test_only_timed_blocks_have_a_length(joined, seconds):
    async with joined(block_time=seconds) as (chain, _):
        assert await chain.block_seconds() == seconds


async def test_an_on_demand_chain_gives_up_on_a_frozen_client(joined):
    async with joined(max_hold=0.2) as (chain, address), Connection([address]) as frozen:
        await frozen.head()
        await chain.wait(5000)  # Waiting anew for every block would run into the test's timeout.
        assert await frozen.head(fresh=True) == 5000


@pytest.mark.parametrize("scheme", ["http", "ws"])
async def test_a_silent_endpoint_times_out_and_the_next_one_is_used(joined, silent_port, scheme):
    async with (
        joined() as (_, address),
        Connection([f"{scheme}://127.0.0.1:{silent_port}", address], 2) as connection,
    ):
        with pytest.raises(Unavailable, match=f"{silent_port}"):
            await connection.head()
        assert await connection.head() == 1


async def test_an_error_names_the_proxy_that_the_call_went_through(monkeypatch, silent_port):
    monkeypatch.setenv("ws_proxy", f"http://127.0.0.1:{silent_port}")
    monkeypatch.setenv("no_proxy", "")
    async with Connection(["ws://node.invalid"], 0.2) as connection:
        with pytest.raises(Unavailable, match="through the proxy in ws_proxy"):
            await connection.head()


async def test_a_socket_that_goes_silent_while_we_wait_is_given_up(joined):
    async with joined(block_time=0.01) as (_, address):
        flowing = asyncio.Event()

        async def relay(reader, writer):
            async def pump(source, sink):
                while data := await source.read(9999):
                    await flowing.wait()
                    sink.write(data)

            far_reader, far_writer = await asyncio.open_connection(
                "127.0.0.1", int(address.rpartition(":")[2])
            )
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

        flowing.set()
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        async with Connection(
            [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", address], 2
        ) as connection:
            await connection.wait(start := await connection.head() + 2)
            flowing.clear()
            with pytest.raises(Unavailable, match="no answer"):
                await connection.wait(start + 100)
            await connection.wait(start + 100)
        server.close()


@pytest.mark.parametrize("scheme", [sp_core.CRYPTO_SR25519, sp_core.CRYPTO_ED25519])
def test_both_signature_schemes_verify(scheme):
    signer = Key(sp_core.Keypair.create_from_seed(bytes(32), scheme))
    assert verify(signer.hotkey, b"m", signer.sign(b"m"))
    assert not any(
        (
            verify(signer.hotkey, b"n", signer.sign(b"m")),
            verify("x", b"m", b""),
            verify(signer.hotkey, b"m", b"x"),
        )
    )


def test_an_encrypted_hotkey_never_prompts(tmp_path):
    Wallet("w", "h", str(tmp_path)).hotkey_file.set_keypair(key(0).pair, password="secret")
    assert Key.load(tmp_path / "w/hotkeys/h", "secret").hotkey == key(0).hotkey
    for password, cause in ((None, "is encrypted"), ("wrong", "cannot open")):
        with pytest.raises(ConfigError, match=cause):
            Key.load(tmp_path / "w/hotkeys/h", password)
