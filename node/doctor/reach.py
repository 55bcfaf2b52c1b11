"""The dial-back check: a validator connects to the address that the node announces."""

import asyncio
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial

from node.chain.keys import Key
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig
from node.daemon import dial_back, startup
from node.daemon.status import ask_daemon
from node.doctor.report import Diagnosis, Result, Unknown, passed
from node.peers.calls import Peers
from node.peers.identity import check_port
from node.protocol.calls import max_message_bytes
from node.protocol.commitment import Address, Commitment
from node.protocol.errors import Unavailable
from node.protocol.run import Run
from node.store.database import Database
from node.store.deny import DenyList
from node.store.folder import Folder


def _diagnosis(reachable: bool, validator: bool, address: Address | None) -> Diagnosis:
    where = f"{address.ip} port {address.port}" if address else "the announced address"
    if reachable:
        return passed(f"a validator connected to {where}")
    result = Result.FAIL if validator else Result.WARN
    return Diagnosis(result, f"no validator can connect to {where}", dial_back.REMEDY)


async def _nobody(peer: str) -> bool:
    return False


async def _nothing(peer: str, message: bytes) -> bytes:
    return b""


async def check(
    config: NodeConfig,
    validator: bool,
    announce: bool,
    run: Run,
    key: Key,
    chain: SubtensorChain,
) -> Diagnosis:
    folder = Folder(config.folder)
    committed = (await chain.subnet(await chain.head())).by_hotkey[key.hotkey].commitment
    if folder.in_use() and folder.http.exists():
        # A second p2pd with the node's key would divert its calls, so the daemon asks for us.
        if (reachable := ask_daemon(folder)["reachable"]) is None:
            raise Unknown("the running node has not been dialled yet", "Ask again in a round.")
        return _diagnosis(reachable, validator, committed.address if committed else None)

    if not folder.is_ours():
        raise Unknown(f"{folder.path} belongs to another user", "Run the doctor as that user.")

    from node.peers.transport import Libp2pTransport

    async with AsyncExitStack() as stack:
        stack.enter_context(folder.locked())
        database = stack.enter_context(closing(Database(folder.database)))
        check_port(config.p2p.host, config.p2p.port)
        listen, peer = startup.listen_address(config, database), startup.peer_key(folder)
        announced = partial(startup.announced, config)
        transport = Libp2pTransport(
            folder.identity, listen, max_message_bytes(0), config.p2p.timeout, announced
        )
        stack.push_async_callback(transport.stop)
        await transport.start(_nobody, _nothing)
        database.set_number(startup.PORT, transport.listen.port)
        address = startup.announced(config, transport.listen)
        wanted = replace(committed or Commitment(run.id[:16], peer), peer=peer, address=address)
        if wanted != committed:
            if not announce:
                raise Unknown(
                    "validators dial only what stands on chain, and this address does not yet",
                    "Add --announce, which writes the hotkey's commitment as a start would.",
                )
            await chain.commit(wanted.encode())
            async with asyncio.timeout(5 * config.chain.timeout):
                await chain.wait(await chain.head(fresh=True) + run.spec.schedule.lead_blocks)
        peers = Peers(run, key.hotkey, chain, transport, config.p2p, DenyList(folder.deny))
        try:
            return _diagnosis(await dial_back.ask(peers), validator, address)
        except Unavailable as error:
            raise Unknown(f"no validator would try: {error}", "Ask again later.") from None
