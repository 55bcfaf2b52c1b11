"""Finding out whether peers can connect to a node, by having a validator try."""

from contextlib import suppress

from node.chain.connection import Connection
from node.observe.events import Dialled, Emit, Trouble
from node.peers.announcer import Announcer
from node.peers.calls import Peers
from node.peers.identity import answers_as
from node.peers.service import Answer
from node.protocol.calls import Method, Reply, Request
from node.protocol.commitment import Commitment
from node.protocol.errors import Refused, Unavailable
from node.protocol.run import Run

REMEDY = (
    "Open or forward that port to this node, or correct p2p.host, p2p.announce and "
    "p2p.announce_port. Meanwhile a miner opens all connections itself, and still earns."
)
RECHECK_ROUNDS = 50
_ASKED = 3


async def serve(peers: Peers, request: Request, payload: bytes) -> Answer:
    """Try to dial the caller. Only its address on chain is tried, so it cannot scan other hosts."""
    caller = (await peers.refresh()).by_hotkey.get(request.sender)
    if not (caller and caller.commitment and (address := peers.dialable(caller))):
        raise Refused("the chain shows no address of yours that may be dialled")
    reached = await answers_as(address, caller.commitment.peer, peers.config.timeout / 3)
    return Reply(), bytes([reached])


async def ask(peers: Peers) -> bool:
    """True if any of a few validators gets through. Raises if none would try."""
    await peers.refresh()
    cause: object = "no other validator is running"
    tried = False
    for hotkey in peers.other_validators()[:_ASKED]:
        try:
            if (await peers.call(hotkey, Method.DIAL_BACK))[1] == b"\1":
                return True
            tried = True
        except Unavailable as error:
            cause = error
    if not tried:
        raise Unavailable(str(cause))
    return False


async def watch(
    run: Run,
    chain: Connection,
    peers: Peers,
    announcer: Announcer,
    emit: Emit,
    identity: Commitment,
) -> None:
    """Asks at each commit deadline until there is an answer, and then now and again.

    A miner that cannot be dialled takes its address off the chain until it next asks, and opens
    all connections itself. A validator has no such way out, so it asks every round.
    """
    while identity.address:
        try:
            now = run.round_at(await chain.head())
        except Unavailable:  # The round loop reports the outage.
            await chain.reached(0)
            continue
        await chain.reached(now.commit)
        skipped = 0
        with suppress(Unavailable):
            emit(Dialled(reachable := await ask(peers)))
            announcer.is_reachable = reachable or identity.validator
            skipped = RECHECK_ROUNDS if reachable or not identity.validator else 0
            if not reachable:
                where = f"{identity.address.ip} port {identity.address.port}"
                emit(Trouble("dial-back", f"no validator can connect to {where}. {REMEDY}"))
        await chain.reached(run.round(now.number + skipped).commit)
        announcer.is_reachable = True
        await chain.reached(run.round(now.number + skipped).tally)
