"""A daemon from start to exit."""

import asyncio
import gc
import importlib
import os
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from node.chain.connection import Connection
from node.chain.keys import Key, verify
from node.chain.registration import newest_subnet, registered
from node.chain.subtensor import SubtensorChain
from node.concurrency import race, run_all
from node.config.schema import NodeConfig, secret
from node.daemon import dial_back, startup, succession
from node.daemon.assembly import Adapters, Conduct, Equipment, Participant
from node.daemon.equipment import equip, folder_of
from node.daemon.monitor import monitoring
from node.daemon.stopping import Stopping
from node.daemon.subnet_watch import SubnetWatch
from node.daemon.watchdog import Watchdog
from node.exchange.exchange import exchange_for
from node.exchange.state import State
from node.failures.machine import faults_in
from node.failures.reporting import tolerating
from node.failures.retries import at_start, patiently
from node.following import idleness
from node.hub.client import HubClient
from node.observe.events import EmissionRead, Emit, Reconnected, Recorded, Started, Stopped, Trouble
from node.protocol.calls import Method, max_message_bytes
from node.protocol.commitment import Commitment
from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.protocol.run import Run, must_migrate
from node.protocol.schedule import EPOCH_BLOCKS
from node.protocol.subnet import Neuron
from node.protocol.units import BLOCK_SECONDS
from node.protocol.wire import Verify
from node.store.moves import Move

if TYPE_CHECKING:
    from node.peers.transport import Libp2pTransport


STALL_SECONDS = 600
RECALLED_ROUNDS = 100
Equip = Callable[[NodeConfig, bool, Run, State, Verify], Equipment]
OnReady = Callable[[float], None]
"""Is told the seconds of a round, once a run's models are loaded."""


async def serve(
    config: NodeConfig,
    validator: bool,
    conduct: Conduct,
    equip: Equip = equip,
    on_ready: OnReady = lambda seconds: None,
) -> None:
    """Returns when the run ends, or on SIGTERM or SIGINT."""
    folder = folder_of(config)
    with faults_in(folder.path), folder.locked():
        key = startup.load_key(config)
        startup.check_settings(config, validator)
        folder.write_pid()
        os.environ.setdefault("BITTENSOR_RUNTIME_CACHE_DIR", str(folder.path / "runtime-cache"))
        startup.raise_descriptor_limit()
        startup.keep_freed_memory()
        role, stopping = "validator" if validator else "miner", Stopping(config.stop_timeout)
        stopping.listen()
        while True:  # Once for each run, if the node follows successors.
            async with monitoring(config, role, key.hotkey, stopping) as emit:
                living = _live(config, validator, conduct, equip, on_ready, key, emit)
                if isinstance(outcome := await race(stopping.signalled(emit), living), str):
                    return emit(Stopped(outcome))
                config = succession.commit_to(outcome, config, emit)
            gc.unfreeze()
            gc.collect()  # The earlier run's model must be gone before the next one is loaded.


async def _live(
    config: NodeConfig,
    validator: bool,
    conduct: Conduct,
    equip: Equip,
    on_ready: OnReady,
    key: Key,
    emit: Watchdog,
) -> str | Move:
    """Returns why the node is done, or the run that it goes on to."""
    folder = folder_of(config)
    hub = HubClient(config.hub.endpoint, secret(config.hub.token), config.hub.timeout)
    async with AsyncExitStack() as stack:
        endpoints = [config.network, *config.chain.fallbacks]
        connection = Connection(endpoints, config.chain.timeout, config.chain_token)
        await stack.enter_async_context(connection)
        # Connect during the download, so that both outages show and an on-demand devnet waits.
        reached = asyncio.ensure_future(at_start(emit, "reaching the chain", connection.head))
        stack.callback(reached.cancel)
        run, genesis = await startup.load_genesis(config, folder, hub, emit)
        lookout = succession.Succession(run, hub, folder, emit)
        if not run.is_current:
            if not run.spec.owner:
                raise must_migrate(run)
            await stack.aclose()
            return await lookout.migrated()
        await reached
        chain = SubtensorChain(connection, run.spec.netuid, run.id, key)

        async def find_self() -> Neuron:
            return registered(await newest_subnet(chain), key.hotkey, run.spec.netuid)

        me = await at_start(emit, "reading the subnet", find_self)
        role_of_node = {"validator": validator, "trains": config.trains(validator)}
        watch = SubnetWatch(run=run, chain=chain, coldkey=me.coldkey, emit=emit, **role_of_node)
        await watch.check_at_start()
        loading = partial(asyncio.to_thread, equip, config, validator, run, genesis, verify)
        equipment = await at_start(emit, "opening the data", loading)
        equipped = equipment.report
        pace = await at_start(emit, "reaching the chain", chain.block_seconds) or BLOCK_SECONDS
        await asyncio.to_thread(on_ready, run.spec.schedule.round_blocks * pace)
        await asyncio.to_thread(importlib.import_module, "node.peers.transport")
        from node.peers.transport import Libp2pTransport

        database, peer = startup.open_database(folder, emit), startup.peer_key(folder)
        stack.callback(database.close)
        transport = Libp2pTransport(
            folder.identity,
            startup.listen_address(config, database),
            max_message_bytes(exchange_for(run, 1).largest),
            config.p2p.timeout,
            partial(startup.announced, config),
        )
        adapters = Adapters(
            chain=chain,
            background_chain=chain.in_background(),
            transport=transport,
            hub=hub,
            folder=folder,
            database=database,
            signer=key,
            verify=verify,
            emit=emit,
        )
        participant = Participant(run, config, adapters, equipment, conduct)
        # A large model's starting weights are a file on disk for as long as anything holds them.
        del genesis, loading, equipment
        peers, service = participant.peers, participant.service
        service.handlers[Method.DIAL_BACK] = partial(dial_back.serve, peers)
        with tolerating(emit, "recalling earlier rounds"):
            for record in await asyncio.to_thread(database.decided, 0, RECALLED_ROUNDS, True):
                emit(Recorded(Head(run, record)))
        # Each full search of the libraries' objects for garbage would stall the loop for 0.3 s.
        gc.collect()
        gc.freeze()
        stack.push_async_callback(transport.stop)
        await transport.start(peers.admits, service.handle)
        database.set_number(startup.PORT, transport.listen.port)

        address = startup.announced(config, transport.listen)
        shown = f"{address.ip} port {address.port}" if address else "none, outbound only"
        role, page = "validator" if validator else "miner", folder.http.read_text().strip()
        emit(Started(role, me.uid, key.hotkey, run.id, shown, run.spec.name, run.spec.rounds, page))
        if equipped:
            emit(equipped)
        identity = Commitment(run.id[:16], peer, validator, address, config.hub.repo or "")

        async def next_round() -> None:
            block = await patiently(emit, "reaching the chain", chain.head)
            await connection.reached(run.round_at(block).tally)

        async def trim_every_round() -> None:
            while True:
                await next_round()
                await asyncio.to_thread(startup.return_freed_memory)

        guards = emit.watch_loop(STALL_SECONDS), emit.watch_rounds(next_round), trim_every_round()
        dialling = dial_back.watch(run, connection, peers, participant.announcer, emit, identity)
        checking = watch.keep_checking(connection.reached)
        paying = _keep_reading_emission(chain, emit)
        follows = config.run.follow_successor and run.spec.owner
        playing: Coroutine[Any, Any, Move | None]
        playing = participant.take_part(identity, while_playing=connection.paced())
        if follows:
            playing = race(lookout.overtaken(connection), playing)
        chores = run_all(_keep_alive(transport, emit), dialling, checking, paying, *guards)
        try:
            move = await race(chores, playing)
        except asyncio.CancelledError:
            await participant.put_steps_aside()
            raise
    if follows:
        return move or await lookout.named()
    if participant.follower.head.state == run.spec.genesis.state:
        emit(Trouble("learning", f"the run has ended with its model unchanged. {idleness.REMEDY}"))
        return "the run's rounds are used up, and it has learned nothing"
    return "the run is complete"


async def _keep_reading_emission(chain: SubtensorChain, emit: Emit) -> None:
    """Only the status page shows it, so a read that fails waits for the next epoch."""
    while True:
        block = await patiently(emit, "reaching the chain", chain.head)
        with suppress(Unavailable):
            emit(EmissionRead(await chain.emissions(), await chain.block_seconds()))
        await chain.connection.reached(block + EPOCH_BLOCKS)


async def _keep_alive(transport: "Libp2pTransport", emit: Emit) -> None:
    while True:
        await transport.died()
        emit(Trouble("p2p", "p2pd exited"))
        await patiently(emit, "p2p", transport.restart)
        emit(Reconnected())
