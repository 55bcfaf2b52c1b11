"""Whom a devnet answers, with the real clients. They all come from 127.0.0.1."""

import asyncio
import hashlib

import aiohttp
import pytest

from node.chain.connection import Connection
from node.chain.keys import Key
from node.chain.registration import newest_subnet
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig
from node.config.sources import load_config
from node.devnet.access import Change
from node.devnet.invites import Terms
from node.devnet.server import register, swap
from node.hub.client import HubClient
from node.protocol.commitment import Commitment
from node.protocol.errors import ConfigError, NeedsOperator, Refused, Unavailable
from node.runs import invite_client
from node.runs.invite_client import change_access
from tests.stored.reopening import unpack
from tests.support import ZEROS, free_port, key

EVERYWHERE, REPO, PARTNER = "0.0.0.0", "lab/model", key("partner")
DEVNET, OF_A_DEVNET = "http://10.0.0.5:9955", f"uid-1.{'ab' * 24}"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "weights").write_bytes(b"learned")
    return {"model.safetensors": tmp_path / "weights"}


def bearing(address, token):
    headers = {"Authorization": f"Bearer {token}"} if token else None
    return aiohttp.ClientSession(address, headers=headers)


async def invited(address, tokens):
    secret = await invite_client.make(address, tokens.host, Terms(stake=0, seconds=600))
    return secret, await invite_client.redeem(address, secret, PARTNER)


async def is_let_in(address, token):
    """Whether the Hub and the chain answer. They must agree."""
    async with bearing(address, token) as http, Connection([address], token=token) as chain:
        if (await http.get("/api/whoami-v2")).status == 200:
            return await chain.head() >= 0
        with pytest.raises(ConfigError, match="credentials"):
            await chain.head()
        return False


@pytest.mark.parametrize("token", [None, OF_A_DEVNET, "hf_of_another_hub"])
async def test_beyond_loopback_a_stranger_reads_nothing(devnet, files, token):
    async with devnet(host=EVERYWHERE) as (address, tokens):
        await HubClient(address, tokens.host).push(REPO, files, "x", "v1", private=False)
        api = f"/api/models/{REPO}"
        reads = [api, f"{api}/refs", f"{api}/tree/main", f"{api}/revision/v1", "/chain"]
        reads += [f"/{REPO}/resolve/main/model.safetensors", "/api/models/no/repo", "/no-route"]
        async with bearing(address, token) as http:
            assert {(await http.get(path)).status for path in reads} == {401}
            for path in ("/access", "/invites", "/api/validate-yaml", "/api/repos/create"):
                assert (await http.post(path, json={})).status == 401
        with pytest.raises(NeedsOperator, match="only those with credentials"):
            await HubClient(address, token).tags(REPO)
        assert not await is_let_in(address, token)

        _, welcome = await invited(address, tokens)
        assert await HubClient(address, welcome.token).tags(REPO) == ["v1"]
        await HubClient(address, welcome.token).push(f"{welcome.namespace}/model", files, "x")
        assert await is_let_in(address, welcome.token)


async def test_a_strangers_idle_socket_holds_no_block_up(devnet):
    async with devnet(host=EVERYWHERE) as (address, tokens), bearing(address, None) as http:
        with pytest.raises(aiohttp.WSServerHandshakeError):
            await http.ws_connect("/chain")
        _, idle = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
        async with Connection([address], token=tokens.host) as chain, asyncio.timeout(60):
            await chain.wait(20)
        idle.close()


@pytest.mark.parametrize("host", ["127.0.0.1", EVERYWHERE])
async def test_withdrawn_access_stays_withdrawn_until_the_host_restores_it(devnet, files, host):
    async with devnet(host=host) as (address, tokens):
        secret, welcome = await invited(address, tokens)
        async with Connection([address], token=welcome.token) as connection:
            await connection.wait_for_writes()
            chain = SubtensorChain(connection, 1, ZEROS, PARTNER)
            await chain.commit(Commitment(ZEROS[:16], ZEROS).encode())
            await connection.wait_for_writes()
            assert (await newest_subnet(chain)).neurons[0].commitment
        with pytest.raises(NeedsOperator, match="the devnet's own token"):
            await change_access(address, welcome.token, Change(withdraw=("lab",)))

        async with bearing(address, welcome.token) as http, http.ws_connect("/chain") as socket:
            await change_access(address, tokens.host, Change(withdraw=(PARTNER.hotkey,)))
            assert (await socket.receive(20)).type is aiohttp.WSMsgType.CLOSED

        async with Connection([address], token=tokens.host) as connection:
            await connection.wait_for_writes()
            chain = SubtensorChain(connection, 1, ZEROS, PARTNER)
            assert not (await newest_subnet(chain)).neurons[0].commitment
            with pytest.raises(Refused, match="withdrawn"):
                await chain.commit(Commitment(ZEROS[:16], ZEROS).encode())

    async with devnet(host=host) as (address, tokens):
        assert not await is_let_in(address, welcome.token)
        with pytest.raises(NeedsOperator, match="withdrawn"):
            await invite_client.redeem(address, secret, PARTNER)
        await change_access(address, tokens.host, Change(restore=(PARTNER.hotkey,)))
        assert await is_let_in(address, welcome.token)


async def test_a_download_is_cut_off_halfway(devnet, tmp_path):
    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(48 << 20)
    async with devnet() as (address, tokens):
        await HubClient(address, tokens.host).push(REPO, {"large": large}, "x")
        async with bearing(address, tokens.for_namespace("guest")) as http:
            download = await http.get(f"/{REPO}/resolve/main/large")
            await change_access(address, tokens.host, Change(withdraw=("guest",)))
            with pytest.raises(aiohttp.ClientPayloadError):
                await download.read()


async def test_every_token_of_a_hotkey_goes_with_it_and_no_other(devnet):
    old, new, heir = (key(name).hotkey for name in ("old", "new", "heir"))
    async with devnet() as (address, tokens):
        async with Connection([address]) as chain:
            await register(chain, tokens, old)
            await swap(chain, tokens, old, new)
        await change_access(address, tokens.host, Change(withdraw=(new,)))
        gone = [("uid-0",), (f"partner-0-{old[:10]}",), ("any", old), ("any", new)]
        kept = [("uid-1",), ("uid-0", heir), (f"partner-0-{heir[:10]}",)]
        found = [await is_let_in(address, tokens.for_namespace(*each)) for each in gone + kept]
        assert found == [False] * len(gone) + [True] * len(kept)


async def test_an_uploads_address_is_no_token_and_is_withdrawn_too(devnet, files):
    async with devnet(host=EVERYWHERE) as (address, tokens):
        token, sha256 = tokens.for_namespace("lab"), hashlib.sha256(b"new").hexdigest()
        await HubClient(address, token).push(REPO, files, "x")
        async with bearing(address, token) as http:
            wanted = {"objects": [{"oid": sha256, "size": 3}]}
            reply = await http.post(f"/{REPO}.git/info/lfs/objects/batch", json=wanted)
            href = (await reply.json())["objects"][0]["actions"]["upload"]["href"]
        path = href.removeprefix(f"{address}/")
        assert not await is_let_in(address, path)
        await change_access(address, tokens.host, Change(withdraw=("lab",)))
        async with bearing(address, None) as http:
            assert (await http.put(f"/{path}", data=b"new")).status == 401


@pytest.mark.parametrize("name", ["release_1/2bit", "release_2/2bit"])
async def test_the_tokens_of_earlier_releases_work_and_can_be_withdrawn(devnet, tmp_path, name):
    config = load_config(unpack(name, tmp_path) / "nodes/1/config.toml")
    hotkey = Key.load(config.wallet.keyfile).hotkey
    async with devnet(host=EVERYWHERE) as (address, tokens):
        assert await is_let_in(address, config.chain_token)
        assert await HubClient(address, config.chain_token).is_private("uid-0/model")
        await change_access(address, tokens.host, Change(withdraw=(hotkey,)))
        assert not await is_let_in(address, config.chain_token)


async def test_a_fallback_is_not_shown_the_token(devnet):
    async with (
        devnet(host=EVERYWHERE) as (address, tokens),
        Connection([f"http://127.0.0.1:{free_port()}", address], token=tokens.host) as chain,
    ):
        for cause in ("Cannot connect", "only those with credentials"):
            with pytest.raises(Unavailable, match=cause):
                await chain.head()


@pytest.mark.parametrize(
    ("network", "endpoint", "token", "to_hub", "to_chain"),
    [
        (DEVNET, None, OF_A_DEVNET, True, True),
        (DEVNET, None, "hf_real", False, False),
        (DEVNET, "https://huggingface.co", "hf_real", True, False),
        (DEVNET, "https://huggingface.co", OF_A_DEVNET, False, False),
        ("finney", None, OF_A_DEVNET, False, False),
        ("finney", None, "hf_real", True, False),
    ],
)
def test_a_token_goes_only_to_its_own_kind_of_hub(network, endpoint, token, to_hub, to_chain):
    run, hub = {"repo": REPO, "id": ZEROS}, {"endpoint": endpoint, "token": token}
    config = NodeConfig.model_validate({"network": network, "run": run, "hub": hub})
    assert (bool(config.hub.token), config.chain_token == token) == (to_hub, to_chain)
