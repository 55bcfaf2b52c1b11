"""`genesis`, `doctor` and the daemons hold a run against its subnet's own settings."""

import asyncio
import re
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
from anyio.from_thread import start_blocking_portal
from bittensor import Wallet

from node.chain.connection import Connection
from node.chain.subtensor import SubtensorChain
from node.concurrency import race
from node.config.files import load_recipe
from node.config.schema import NodeConfig
from node.daemon.subnet_watch import SubnetWatch
from node.devnet import server
from node.doctor import settings
from node.observe.events import Alert, Trouble
from node.protocol import subnet_fit
from node.protocol.errors import NeedsOperator
from node.protocol.subnet import Neuron
from node.rehearsal import reference
from tests.sim.adapters import SimChain
from tests.sim.network import Link
from tests.support import ZEROS, in_process, key, make_run, usual_settings

OWNER = key("owner").hotkey
SHIPPED = sorted((Path(__file__).parents[2] / "configs/runs").glob("*.toml"))
FATAL = {
    "tempo": ({"tempo": 7200}, "has 72 rounds, but .* lasts for only 19 votes"),
    "lag": ({"finality_lag": 5}, "6 blocks to become final, and schedule.lead_blocks is 5"),
    "burn": ({"burn_commitments": True}, "charges for commitments"),
}
DOUBTFUL = {
    "tempo": ({"tempo": 720}, "long commitments and restarts can use up"),
    "lag": ({"finality_lag": 4}, "5 blocks to become final"),
    "immunity": ({"immunity": 1000}, "a full subnet evicts it first"),
    "cutoff": ({"activity_cutoff": 90}, "ignores a validator 90 blocks after"),
    "least weights": ({"least_weights": 8}, "demands 8 weights"),
    "null consensus": ({"null_consensus": True}, "only one hotkey has a permit"),
    "owner": ({"owner": OWNER}, "burns all that .* earns as a miner"),
}
CASES = [
    *(pytest.param(*case, True, id=f"fatal {name}") for name, case in FATAL.items()),
    *(pytest.param(*case, False, id=name) for name, case in DOUBTFUL.items()),
]


@pytest.fixture
def subnet(devnet):
    @asynccontextmanager
    async def with_settings(changes):
        async with devnet(settings=changes) as (address, tokens):
            async with Connection([address]) as connection:
                await server.register(connection, tokens, key("v").hotkey, 1000, OWNER)
                await server.register(connection, tokens, key("m").hotkey, 0, OWNER)
                await connection.wait_for_writes()
            yield address

    # It is served from another thread, since commands run their own event loop in this one.
    with start_blocking_portal() as portal:
        yield lambda changes: portal.wrap_async_context_manager(with_settings(changes))


async def diagnosis(address, tmp_path, validator=False, **config):
    """For a hotkey that is not registered yet, in a wallet of the coldkey `OWNER`."""
    Wallet("w", "default", str(tmp_path)).coldkeypub_file.set_keypair(key("owner").pair, False)
    config |= {"network": address, "run": {"repo": "a/b", "id": ZEROS}, "folder": tmp_path}
    config = NodeConfig.model_validate(config | {"wallet": {"path": tmp_path, "name": "w"}})
    async with Connection([address]) as connection:
        chain = SubtensorChain(connection, 1, ZEROS)
        return await settings.check(config, validator, make_run(), chain, None)


@pytest.mark.parametrize(("changes", "words", "fatal"), CASES)
def test_genesis_and_doctor_say_what_will_go_wrong_before_anyone_pays(
    subnet, tmp_path, capsys, changes, words, fatal
):
    spec = {"name": "x", "netuid": 1, "rounds": 1, "model": {"config": reference.MODEL}}
    spec |= {"data": {"path": "missing"}, "validators": {"first": [key("v").hotkey]}}
    (path := tmp_path / "run.toml").write_text(tomli_w.dumps(spec))
    with subnet(changes) as address:
        command = "genesis", path, "--repo", "a/b", "--network", address
        status, _, told = in_process(capsys, *command)
        found = asyncio.run(diagnosis(address, tmp_path))
    # A genesis that is not refused for the subnet goes on to its data, which is missing.
    assert status == 78 and ("missing" in told, "Warning: " in told) == (not fatal, not fatal)
    assert re.search(words, told) and re.search(words, found.detail) and found.remedy
    assert found.result == ("fail" if fatal else "warn")


@pytest.mark.parametrize("wanted", [{"min_stake": 1001}, {"min_deciding_stake": 1001}])
def test_genesis_refuses_a_run_whose_validators_can_decide_nothing(
    subnet, tmp_path, capsys, wanted
):
    spec = {"name": "x", "netuid": 1, "rounds": 1, "model": {"config": reference.MODEL}}
    spec |= {"data": {"path": "missing"}, "validators": {"first": [key("v").hotkey], **wanted}}
    (path := tmp_path / "run.toml").write_text(tomli_w.dumps(spec))
    with subnet({}) as address:
        status, _, told = in_process(capsys, "genesis", path, "--repo", "a/b", "--network", address)
    assert status == 78 and "no round can be decided" in told


def test_a_permit_without_stake_decides_nothing():
    owner = Neuron(uid=0, hotkey=key("v").hotkey, coldkey=OWNER, registered=0, stake=0, permit=True)
    (objection,) = subnet_fit.to_validators(make_run().spec, [owner])
    assert objection.fatal and "a stake of 0" in objection.cause
    assert not list(subnet_fit.to_validators(make_run().spec, [replace(owner, stake=1)]))


def test_the_doctor_passes_a_usual_subnet_and_warns_a_validator_that_trains(subnet, tmp_path):
    with subnet({}) as address:
        usual = asyncio.run(diagnosis(address, tmp_path / "a"))
        training = asyncio.run(diagnosis(address, tmp_path / "b", True, training={"enabled": True}))
    assert usual.result == "pass" and "tempo 360, finality lag 2" in usual.detail
    assert (training.result, training.remedy) == ("warn", subnet_fit.SECOND_HOTKEY)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_run_fits_a_new_subnet(path):
    fitted = subnet_fit.sized_for_immunity(load_recipe(path), usual_settings())
    assert not list(subnet_fit.to_run(fitted, usual_settings()))


def test_an_average_that_the_owner_has_chosen_is_kept_and_warned_of():
    spec, short = make_run(scoring={"average_rounds": 10}).spec, {"immunity": 1850}
    assert subnet_fit.sized_for_immunity(spec, usual_settings(**short)) == spec
    (objection,) = subnet_fit.to_run(spec, usual_settings(**short))
    assert "only 50% of an equal veteran's" in objection.cause


def test_a_daemon_refuses_to_start_on_such_a_subnet_and_alerts_if_it_becomes_one(world):
    w, events = world("validator"), []
    chain = SimChain(w.chain, Link(), w.actors[0].key.hotkey)
    role = {"coldkey": OWNER, "validator": True, "trains": True}
    watch = SubnetWatch(run=w.run, chain=chain, emit=events.append, **role)

    async def script():
        await watch.check_at_start()
        w.chain.ledger.change(burn_commitments=True)
        await race(watch.keep_checking(w.chain.reached), w.chain.reached(800))
        with pytest.raises(NeedsOperator, match="charges for commitments"):
            await watch.check_at_start()

    w.play(script())
    assert [type(event) for event in events] == [Trouble, Alert, Alert]
    assert "second hotkey" in events[0].error
