"""Rounds in one process: real training and the real judge, without a chain or a network."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from node.chain.keys import Key, verify
from node.exchange.exchange import exchange_for
from node.hub.client import HubClient
from node.miner.local_model import Diverged, LocalModel
from node.proof.inputs import RoundInputs, Updates
from node.proof.judge import Judge
from node.protocol.deciding import Facts
from node.protocol.figures import Probe
from node.protocol.head import Head
from node.protocol.messages import Manifest, Presence
from node.protocol.record import Finding, Panel, Record
from node.protocol.schedule import Round
from node.protocol.spec import Recipe
from node.protocol.wire import Signed, canonical, digest_of, seal
from node.rehearsal.cheats import Copier
from node.rehearsal.honest_swarm import own_trainer, pace
from node.runs.defaults import expected_by
from node.runs.genesis import create
from node.training.gradients import GradientMeter

OnStep = Callable[[str, int], None]
"""Is told a player's name and its steps so far."""


@dataclass(frozen=True)
class Player:
    """One miner of a rehearsal, and how fast it is beside the spec's usual miner."""

    model: LocalModel
    speed: float
    uid: int


class Rehearsal:
    """A run that players join and leave. Each `play` is one round."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        data_hub: HubClient | None = None,
        bf16: bool = False,
        seed: int | None = None,
        miners: int | None = None,
    ) -> None:
        """`seed` decides the keys, the blocks and the miners' data. By default, the recipe does.

        The settings that the recipe leaves open are derived for `miners`.
        """
        expected = expected_by(recipe, miners)
        # The players' speeds are given, so the rounds have no swarm to follow.
        fixed = {
            "training": recipe.training.model_copy(update={"swarm_batch_tokens": None}),
            "schedule": recipe.schedule.model_copy(update={"miners": None}),
        }
        recipe = recipe.model_copy(update=fixed)
        self.made = made = create(recipe, "rehearsal/genesis", folder, data_hub, expected=expected)
        self.run, self.state = made.run, made.state
        if seed is not None:
            # The id assigns the data, and a real one hashes a loss that differs between machines.
            self.run = replace(self.run, id=digest_of(canonical(["rehearsal", seed])))
        self.model, self.corpus, self.sources = made.model, made.corpus, made.data.sources
        self.head, self._bf16 = Head(self.run), bf16
        self._seed = recipe.seed if seed is None else seed
        self.meter = GradientMeter(self.model, bf16)
        self.judge = Judge(self.corpus, self.meter, verify)
        self.validator = key_of(self._seed, "validator")
        self.players: dict[str, Player] = {}
        self._joined = 0
        self.decided: Updates | None = None
        """The head's updates and aggregate."""
        self.last_round: int | None = None
        """If known, it saves the overlapped steps that no update would hold."""

    def join(self, name: str, kind: type[LocalModel] = LocalModel, speed: float = 1.0) -> None:
        trainer = own_trainer(self.model, self.run.spec, self._bf16)
        model = kind(key_of(self._seed, name), trainer, self.corpus, self.head, self.state)
        self.players[name] = Player(model, speed, self._joined)
        self._joined += 1

    def leave(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.players[name]

    def play(self) -> Record:
        return self.decide(self.inputs())

    def close(self, probes: dict[int, Probe] | None = None) -> Record:
        """A last round without training, whose record judges and pays the one before."""
        ended = self.run.spec.model_copy(update={"rounds": self.head.progress})
        self.run = replace(self.run, spec=ended)
        self.head = Head(self.run, self.head.record)
        return self.decide(self.inputs(probes=probes))

    def probe(self) -> dict[int, Probe]:
        """The probes of the last record's updates, by UID."""
        if not (self.decided and self.head.record and self.head.record.body.pending):
            return {}
        return self.judge.prober(self.head, self.state, self.decided, self.head.round).probe_all()

    def inputs(
        self, on_step: OnStep = lambda name, steps: None, probes: dict[int, Probe] | None = None
    ) -> RoundInputs:
        """Let every player train and submit. UIDs follow the order of joining."""
        probes = self.probe() if probes is None else probes
        now = self.run.round(self.head.round + 1)
        arrivals, manifests = [], {}
        pieces: dict[str, bytes] = {}
        first: list[bytes] = []
        for name, player in self.players.items():
            if isinstance(player.model, Copier) and first:
                # An accomplice shows it this round's update, which a stranger could not get.
                player.model.loot = exchange_for(self.run, now.number).decode_all(first)
            manifest, own = self._train(player, now, partial(on_step, name))
            if manifest:
                first = first or own
                manifests[manifest.digest] = manifest.body
                pieces |= dict(zip(manifest.body.pieces, own, strict=True))
            arrivals.append(
                Finding(
                    uid=player.uid,
                    hotkey=player.model.signer.hotkey,
                    registered=0,
                    presence=Presence.TRAINING,
                    manifest=manifest.digest if manifest else None,
                    probe=probes.get(player.uid),
                )
            )
        claimed = {stretch.block for manifest in manifests.values() for stretch in manifest.claim}
        facts = Facts(
            round=now.number,
            block_hash=self._hash(now.commit),
            panel=Panel(validators=(self.validator.hotkey,), reporters=(self.validator.hotkey,)),
            findings=arrivals,
            data_hashes=tuple((block, self._hash(block)) for block in sorted(claimed)),
        )
        return RoundInputs(self.head, self.state, facts, Updates(manifests, pieces.__getitem__))

    def _hash(self, block: int) -> str:
        return digest_of(canonical([self._seed, block]))

    def _train(
        self, player: Player, now: Round, on_step: Callable[[int], None]
    ) -> tuple[Signed[Manifest] | None, list[bytes]]:
        model, training = player.model, self.run.spec_in(now.number).training
        if self.run.rests(now.number, self.head.progress):
            return None, []
        steps, size = pace(training, player.speed)
        # A banned miner's update is never opened, so there is no need to spend time on it.
        if self.head.standing(model.signer.hotkey, 0).banned_until >= now.number:
            steps = 0

        def train(until: int, block: int) -> None:
            while model.steps < until:
                model.step(now.number, block, self._hash(block), size)
                on_step(model.steps)

        try:
            train(steps, now.opens)
            submission, pieces = model.submit(now.number)
            if now.number != self.last_round:
                train(steps + steps * training.overlap_steps // training.inner_steps, now.commit)
        except Diverged:
            return None, []
        return submission.manifest, pieces

    def decide(self, inputs: RoundInputs) -> Record:
        """Average a round's updates, try the result, and move every player to its state."""
        draft = self.judge.draft(inputs)
        record, self.state = draft.conclude(self.judge.trial(draft) if draft.pieces else None)
        self.head = Head(self.run, seal(record, self.validator))
        updates, aggregate = inputs.updates, dict(zip(draft.digests, draft.pieces, strict=True))
        self.decided = Updates(updates.manifests, lambda d: aggregate.get(d) or updates.read(d))
        for player in self.players.values():
            player.model.move_to(self.head, self.state)
        return record


def key_of(seed: int, name: str) -> Key:
    return Key.from_phrase(f"{seed}/{name}")
