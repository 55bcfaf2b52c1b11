"""Replays a published run from its starting weights, and checks all that it claims."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from node.chain.keys import verify
from node.data.opening import DataAccess
from node.exchange.state import State
from node.following.decisions import newest_decision
from node.old_formats import reading
from node.ports import Chain, Hub
from node.proof.inputs import Updates
from node.protocol.adoption import check_adoption
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Pruned, Unavailable
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.rewards import same_weights, weights
from node.protocol.tally import active, tally
from node.publishing import archive
from node.results import replay
from node.results.audit_checkpoint import Say, audit_checkpoint
from node.results.audit_judges import Judges
from node.results.audit_record import check_aggregate, check_derivation, updates_in
from node.results.audit_tolerances import check_probes
from node.results.published import Published, require_parent, validators_repos
from node.store import history

WEIGHT_HISTORY = 32
"""How many records old the chain's weights may be, given the rate limit and commit-reveal."""


class Audit:
    """One run's audit. Each step raises Malformed with the first thing that does not hold."""

    def __init__(self, published: Published, say: Say) -> None:
        self._published, self._say = published, say
        self._run, self._scratch = published.run, published.scratch
        self.head = Head(self._run)
        self._digests = {0: self._run.id}
        self._rewinds = {0: self.head.as_rewind()}
        """For each round so far, what an amendment must say to go back to it."""
        self._last_updates: Updates | None = None
        """The head's, whose probes are in the next record."""
        self._weights: list[tuple[int, dict[int, float]]] = []

    async def replay(self, data: DataAccess) -> None:
        published, genesis = self._published, self._scratch / "genesis"
        await archive.download_genesis(
            published.hub, self._run.spec.genesis.repo, self._run.id, genesis
        )
        _, state = archive.read_genesis(genesis, self._run.id)
        self._say(f"the starting weights are those of run {self._run.id}")
        if carried := self.head.carried:
            self._say(
                f"not checked: what it carries over from round {carried.round} of run "
                f"{carried.run[:12]}, which --run {carried.run[:12]} audits"
            )
        count, kept = len(published.rounds()), len(published.rounds(history.UPDATES))
        judges, rejudged, with_updates = Judges(self._run, data, genesis, self._say), 0, 0
        for number in published.rounds():
            record = await published.record(number)
            if record.body.parent_round > self.head.round:
                raise Unavailable(
                    f"the record of round {record.body.parent_round} is not published"
                )
            require_parent(record.body, self.head.pointer)
            try:
                check_adoption(self.head, record.body, verify)
                self._check_rewind(record.body)
                with_updates += any(entry.finding.examined for entry in record.body.entries)
                if self._run.is_current:
                    rejudged += await self._check_judging(judges, record.body, state)
                state = await replay.apply_published(published, self.head, state, record.body)
            except Malformed as error:
                raise Malformed(f"round {number}: {error}") from None
            self.head, self._digests[number] = Head(self._run, record), record.digest
            self._rewinds[number] = self.head.as_rewind()
            self._weights = [*self._weights[-WEIGHT_HISTORY:], (number, weights(record.body))]
        if self._run.is_current:
            closing = f"; the last only judges and pays round {self.head.shown_round}"
            self._say(
                f"{count} records are signed, linked, and have the verdicts that their findings "
                f"give{closing * self.head.is_closing}"
            )
        else:
            self._say(f"{count} records are signed and linked")
        self._say(f"their aggregates replay to state {state.digest[:12]}, bit for bit")
        if amendments := len(self.head.run.amendments):
            self._say(
                f"{amendments} amendments are the owner's, in order, and were adopted in time"
            )
        if not self._run.is_current:
            release = reading.RELEASES[protocol := self._run.spec.protocol]
            return self._say(
                f"not checked: the verdicts and the judging, as they follow protocol {protocol}; "
                f"muster's {release} can check them"
            )
        if rejudged:
            self._say(
                f"{rejudged} of {with_updates} rounds judge the same again, from their updates"
            )
        if kept > rejudged:
            self._say(f"not checked: the judging of {kept} rounds, which needs --data")
        if (unkept := with_updates - kept) > 0:
            self._say(f"not checked: the judging of {unkept} rounds without their updates")

    def _check_rewind(self, record: Record) -> None:
        """Nodes take the owner's word that the state was an earlier round's."""
        if rewind := record.rewind:
            if rewind != self._rewinds.get(rewind.round):
                raise Malformed(f"it rewinds to a model that is not that of round {rewind.round}")
            self._say(f"round {record.round} rewinds the run to the model of round {rewind.round}")

    async def _check_judging(self, judges: Judges, record: Record, state: State) -> bool:
        """Returns whether the updates were judged again, beyond the check of the verdicts."""
        parent, (earlier, self._last_updates) = self.head, (self._last_updates, None)
        check_derivation(parent, record)
        if earlier and (judge := judges.for_spec(parent.run.spec_in(parent.round))):
            check_probes(record, judge.prober(parent, state, earlier, parent.round).probe_all())
        spec = parent.run.spec_in(record.round)
        if self._published.has(record.round, history.UPDATES) and (judge := judges.for_spec(spec)):
            blobs = await self._published.updates(record.round)
            updates = updates_in(blobs, parent, record)
            pieces = check_aggregate(judge, parent, state, record, updates)
            aggregate = dict(zip(record.aggregate, pieces, strict=True))
            self._last_updates = Updates(updates.manifests, lambda d: aggregate.get(d) or blobs[d])
            return True
        return False

    async def checkpoints(self) -> None:
        hub, folder, count = self._published.hub, self._scratch / "checkpoint", 0
        for repo in self._published.repos:
            for number, step in history.checkpoints(self._run.id, await hub.tags(repo)):
                if step or not 0 < number <= self.head.round:  # A tag may be newer than the audit.
                    continue
                await archive.download_checkpoint(hub, repo, self._run, (number, 0), folder)
                try:
                    if audit_checkpoint(
                        folder, lambda _: None, self._run.id, agreed=True
                    ).digest != self._digests.get(number):
                        raise Malformed("its record is not the run's")
                except Malformed as error:
                    raise Malformed(f"checkpoint {number} in {repo}: {error}") from None
                shutil.rmtree(folder)
                count += 1
        self._say(
            f"{count} checkpoints hold the replayed bits, and metadata that fits their records"
        )

    def report_weights(self) -> None:
        shares = self._weights[-1][1] if self._weights else {}
        listed = ", ".join(f"UID {uid} {share:.4f}" for uid, share in shares.items())
        self._say(
            f"the chain weights that follow: {listed or 'none, as nobody has earned anything'}"
        )

    async def compare_weights(self, chain: Chain) -> None:
        subnet = await chain.subnet(await chain.head())
        for neuron in active(self.head.run, subnet, self.head.round):
            if (shown := await chain.weights(neuron.uid)) == {neuron.uid: 1}:
                shown = {}  # This is how a validator pays nobody.
            rounds = [number for number, shares in self._weights if same_weights(shares, shown)]
            verdict = f"are those of round {rounds[-1]}" if rounds else "fit no recent record"
            self._say(f"the weights that UID {neuron.uid} has on chain {verdict}")


async def compare_votes(chain: Chain, hub: Hub, head: Head, say: Say) -> None:
    run = head.run
    block = await chain.head()
    if run.round(head.round).tally > block:
        raise Malformed(f"the chain has not reached the tally of round {head.round}")
    try:
        subnet = await chain.subnet(run.round(head.round).tally)
        found = tally(run, subnet, head.round)
    except Pruned:
        found = (await newest_decision(chain, run, run.round_at(block).number - 1, 0)).record
        if found and found.round > head.round and await _closes(chain, hub, head, found):
            found = head.pointer
        if not found or found.round > head.round:
            return say(f"not checked: the chain no longer shows the votes of round {head.round}")
    if found != head.pointer:
        raise Malformed(f"the chain's votes did not decide this record of round {head.round}")
    say(f"the chain's votes decided this record of round {head.round}")


async def _closes(chain: Chain, hub: Hub, head: Head, decided: Pointer) -> bool:
    """Whether the decided record is the closing one, on top of this head.

    Its votes stay on chain, and so vouch for the last checkpoint after that round's own are gone.
    """
    if not head.is_trained:
        return False
    with TemporaryDirectory() as scratch, suppress(Unavailable, Malformed):
        published = Published(hub, head.run, Path(scratch))
        await published.add_those_that_answer(await validators_repos(chain, head.run))
        record = await published.record(decided.round)
        return (record.digest, record.body.parent_pointer) == (decided.digest, head.pointer)
    return False
