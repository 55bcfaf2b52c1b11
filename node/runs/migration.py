"""Carries an unfinished run of an earlier protocol on, as a new run under the present one.

The new run starts from the last decided weights and outer momentum. Its spec is the earlier one as
amended, and `genesis.carried` holds the rest: the place in the schedule, the bans and the ledger.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from node.chain.keys import Key, verify
from node.chain.subtensor import SubtensorChain
from node.old_formats.data import OTHER_HELD_OUT
from node.protocol.adoption import adopt, next_amendment
from node.protocol.amendments import changes_between
from node.protocol.carried import Carried, Earnings
from node.protocol.errors import ConfigError
from node.protocol.figures import Standing
from node.protocol.head import Head
from node.protocol.run import Run, tag
from node.protocol.schedule import KEPT_BLOCKS, LEAST_SHARE_BLOCKS, Schedule
from node.protocol.spec import PROTOCOL, RunSpec
from node.protocol.subnet import Subnet, SubnetSettings
from node.protocol.successor import Successor
from node.protocol.tally import active
from node.protocol.timeline import amended_spec
from node.protocol.units import MICRO
from node.protocol.verdicts.pay import averaged_rounds
from node.protocol.wire import seal
from node.publishing import archive, notices, shared_data
from node.publishing.leftovers import leftovers
from node.runs import data_sharing
from node.runs.carried_data import CarriedData
from node.runs.last_decided import LastDecided, last_decided
from node.runs.live import Live
from node.runs.opened_run import OpenedRun
from node.store import checkpoint
from node.store.moves import Move, add_move


@dataclass(frozen=True)
class Migration:
    """A new run that is made, and not yet published."""

    earlier: LastDecided
    run: Run
    """With the amendments that still lie ahead, signed anew."""
    genesis: Path
    """A folder with the files that the new run pins."""

    def lines(self) -> Iterator[str]:
        """What the operator is asked to agree to."""
        old, head, totals = self.earlier.head, Head(self.run), self.earlier.ledger.as_json()
        rounds, ahead = self.run.spec.rounds, len(self.run.amendments)
        bans = sum(standing.banned_until > 0 for standing in head.standings.values())
        yield (
            f"Run {old.run.id[:12]} ({old.run.spec.name}) goes on under protocol {PROTOCOL} as run "
            f"{self.run.id[:12]}, in {self.run.spec.genesis.repo}. It keeps:"
        )
        yield f"  the weights and the outer momentum of round {old.round}, state {old.state[:12]}"
        yield f"  its place in the schedule: {head.progress:,} of {rounds:,} rounds are done"
        yield f"  the ledger, with {totals['credit']:,} tokens of credit, and {bans} current bans"
        yield f"  {len(old.run.amendments)} adopted amendments, and {ahead} that lie ahead"
        yield "Miners prove their work anew, and their optimizers start afresh."
        accounts = (standing.account for standing in old.standings.values())
        if unproven := sum(max(0, account.claimed - account.paid) for account in accounts):
            yield f"Claims of {unproven:,} tokens that were not proven yet stay unpaid."
        yield OTHER_HELD_OUT
        yield f"The new run is {'private' if self.run.is_private else 'public'}."
        yield "A round that the earlier run's validators decide after this is left behind."


async def already_made(opened: OpenedRun) -> Run | None:
    """The migration that the owner has published before, from this machine or from another."""
    hub, scratch = opened.hub, opened.scratch
    if not (
        named := await notices.posted_successor(hub, opened.run, verify, scratch, notices.MIGRATION)
    ):
        return None
    run = await archive.download_run(
        hub, named.repo, named.id, tag(named.id, 0), scratch / named.id
    )
    add_move(opened.config.folder, Move(left=opened.run.id, repo=named.repo, id=named.id))
    return run


async def prepare(opened: OpenedRun, repo: str, key: Key | None, public: bool) -> Migration:
    """`key` is the owner's, if the run has one."""
    async with opened.connect() as connection:
        chain = SubtensorChain(connection, opened.run.spec.netuid, opened.run.id)
        earlier, live = await last_decided(opened, chain), await opened.live(connection)
    if (old := earlier.head).final:
        raise ConfigError(
            f"the run ended in round {old.round}, so nothing is left to carry on: "
            "`muster export` writes its model, and `muster genesis` starts a new run from it"
        )
    is_private = old.run.is_private and not public
    if is_private and await opened.hub.is_private(repo) is False:
        raise ConfigError(
            f"the run has local data, and so is private, but {repo} is public: make its repos "
            "private, or give --public"
        )
    run, genesis = await asyncio.to_thread(_new_run, opened, earlier, live, repo, key, is_private)
    return Migration(earlier, run, genesis)


def _new_run(
    opened: OpenedRun,
    earlier: LastDecided,
    live: Live,
    repo: str,
    key: Key | None,
    is_private: bool,
) -> tuple[Run, Path]:
    old, data = earlier.head, CarriedData(opened, earlier.genesis, opened.scratch / "described")
    # The owner may have posted amendments that no record has adopted yet.
    amendments = (*old.run.amendments, *live.run.amendments[len(old.run.amendments) :])

    def spec_in(number: int) -> RunSpec:
        return amended_spec(old.run.spec, amendments, number) if amendments else old.run.spec

    spec = data.repin(last := spec_in(old.round + 1))
    loss, source_losses = data.losses(last, earlier.state.weights)
    start = {"repo": repo, "state": old.state, "loss": loss, "source_losses": source_losses}
    genesis = spec.genesis.model_copy(update=start | {"carried": _carried(earlier, spec)})
    # The validators that the spec names first may be long gone.
    voters = tuple(neuron.hotkey for neuron in active(old.run, live.subnet, old.round + 1))
    changes = {
        "protocol": PROTOCOL,
        "public": None if is_private == spec.data.is_local else not is_private,
        "schedule": _schedule(spec.schedule, live.subnet, live.settings),
        "validators": spec.validators.model_copy(update={"first": voters or spec.validators.first}),
        "genesis": genesis,
    }
    run = Run.seal(spec.model_copy(update=changes))
    for first in sorted({a.holds_from for a in amendments if a.holds_from > old.round + 1}):
        assert key
        before, spec = spec, data.repin(spec_in(first))
        if changes := changes_between(before, spec):
            signed = seal(next_amendment(run, changes, first - old.round), key)
            run = adopt(run, 1, [signed.raw.decode()], verify)
    return run, data.folder


def _schedule(old: Schedule, subnet: Subnet, settings: SubnetSettings) -> Schedule:
    """The earlier one from now on, with every phase, and with time for a write to become final."""
    write = settings.finality_lag + 2
    lead, deliver = (
        max(old.lead_blocks, write),
        min(old.deliver_blocks, KEPT_BLOCKS - 1 - LEAST_SHARE_BLOCKS),
    )
    train = max(old.train_blocks, lead + 1)
    changes = {
        "start_block": subnet.block + train,
        "train_blocks": train,
        "deliver_blocks": deliver,
        "share_blocks": min(old.with_default_phases().share_blocks, KEPT_BLOCKS - 1 - deliver),
        "slot_blocks": max(old.slot_blocks, write),
        "lead_blocks": lead,
    }
    return old.model_copy(update=changes).with_default_phases()


def _carried(earlier: LastDecided, spec: RunSpec) -> Carried:
    head, span = earlier.head, averaged_rounds(spec.scoring)

    def carried_over(old: Standing) -> Standing:
        """Evidence of work stays behind with the proof that gathered it."""
        return Standing(
            registered=old.registered,
            credit=old.credit,
            score=old.score,
            recent=old.recent or ((old.score // MICRO,) * span if old.score else ()),
            strikes=old.strikes,
            banned_until=max(0, old.banned_until - head.round),
            formerly=old.formerly,
            refuted=old.refuted,
        )

    lines = (asdict(line) for line in earlier.ledger.lines())
    return Carried(
        run=head.run.id,
        round=head.round,
        record=head.digest,
        progress=head.progress,
        standings={hotkey: carried_over(each) for hotkey, each in head.standings.items()},
        ledger=tuple(
            Earnings(**{key: line[key] for key in Earnings.model_fields}) for line in lines
        ),
    )


async def publish(
    opened: OpenedRun, migration: Migration, key: Key | None, say: Callable[[str], None]
) -> None:
    """The owner's notice comes last, so that no node follows it to a run that is half there."""
    hub, run, earlier = opened.hub, migration.run, migration.earlier
    repo, folder = run.spec.genesis.repo, opened.scratch / "migrated"
    await asyncio.to_thread(
        checkpoint.write_state, folder, migration.genesis, Head(run), earlier.state
    )
    files: dict[str, Path] = checkpoint.files_in(folder)
    for name in (f"{checkpoint.BASE}/{name}" for name in run.spec.genesis.base):
        files[name] = earlier.genesis / name
    old_files = await leftovers(hub, repo, files)
    await hub.push(repo, files, f"Start run {run.id}", tag(run.id, 0), old_files, run.is_private)
    if await shared_data.is_shared(hub, opened.config, opened.run):
        new = OpenedRun(opened.config, hub, run, migration.genesis)
        await data_sharing.share(new, [stage.spec for stage in run.stages], say)
        await shared_data.withdraw(hub, opened.config, opened.run)
    if key:
        await _post_notices(opened, run, key)
    add_move(opened.config.folder, Move(left=opened.run.id, repo=repo, id=run.id))


async def _post_notices(opened: OpenedRun, run: Run, key: Key) -> None:
    hub, scratch = opened.hub, opened.scratch
    for number, each in enumerate(run.amendments, 1):
        await notices.post(hub, run, number, each.signed.encode(), scratch)
    if successor := await notices.posted_successor(hub, opened.run, verify, scratch):
        again = seal(successor.model_copy(update={"run": run.id}), key)
        await notices.post(hub, run, notices.SUCCESSOR, again.raw, scratch)
    named = Successor(
        run=opened.run.id, round=0, signer=key.hotkey, repo=run.spec.genesis.repo, id=run.id
    )
    await notices.post(hub, opened.run, notices.MIGRATION, seal(named, key).raw, scratch)
