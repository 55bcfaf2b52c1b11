"""Rounds in one process: real training and the real judge, without a chain or a network."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from node.chain.keys import Key, verify
from node.exchange.exchange import exchange_for
from node.hub.client import HubClient
from node.miner.local_model import Diverged, LocalModel
from node.proof.inputs import RoundInputs
from node.proof.judge import Judge
from node.protocol.head import Head
from node.protocol.messages import Manifest, Presence
from node.protocol.record import Finding, Record
from node.protocol.schedule import Round
from node.protocol.spec import Recipe, TrainingSpec
from node.protocol.wire import Signed, canonical, digest_of, seal
from node.rehearsal.cheats import Copier
from node.runs.genesis import create
from node.training.gradients import GradientMeter
from node.training.trainer import Trainer

SHARES_OF_THE_DEVICE = 2
"""A micro-batch may take only a part of the free memory, as more players may join."""
OnStep = Callable[[str, int], None]
"""Is told a player's name and its steps so far."""


@dataclass(frozen=True)
class Player:
    """One miner of a rehearsal, and how fast it is beside the spec's usual miner."""

    model: LocalModel
    speed: float

    def pace(self, training: TrainingSpec) -> tuple[int, int]:
        """Its steps and their batch size. It takes fewer steps only at the smallest batch."""
        sizes, wanted = training.batch_sizes, training.batch_size * self.speed
        size = min(max(round(wanted), sizes[0]), sizes[-1])
        return max(1, round(training.inner_steps * min(1, wanted / sizes[0]))), size


class Rehearsal:
    """A run that players join and leave. Each `play` is one round."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        data_hub: HubClient | None = None,
        bf16: bool = False,
        seed: int | None = None,
    ) -> None:
        """`seed` decides the keys, the blocks and the miners' data. By default, the recipe does."""
        made = create(recipe, "rehearsal/genesis", folder, data_hub)
        self.run, self.state = made.run, made.state
        if seed is not None:
            # The id assigns the data, and a real one hashes a loss that differs between machines.
            self.run = replace(self.run, id=digest_of(canonical(["rehearsal", seed])))
        self.model, self.corpus = made.model, made.corpus
        self.head, self._bf16 = Head(self.run), bf16
        self._seed = recipe.seed if seed is None else seed
        self.meter = GradientMeter(self.model, bf16)
        self.judge = Judge(self.corpus, self.meter, verify)
        self.validator = key_of(self._seed, "validator")
        self.players: dict[str, Player] = {}
        self.last_round: int | None = None
        """If known, it saves the overlapped steps that no update would hold."""

    def join(self, name: str, kind: type[LocalModel] = LocalModel, speed: float = 1.0) -> None:
        spec = self.run.spec
        # All players share one copy of a LoRA run's base model.
        frozen = {id(p): p for p in self.model.module.parameters() if not p.requires_grad}
        trainer = Trainer(deepcopy(self.model, frozen), spec.training, bf16=self._bf16)
        trainer.fit(spec.data.sequence_length, trainer.room() // SHARES_OF_THE_DEVICE)
        model = kind(key_of(self._seed, name), trainer, self.corpus, self.head, self.state)
        self.players[name] = Player(model, speed)

    def leave(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.players[name]

    def play(self) -> Record:
        return self.decide(self.inputs())

    def inputs(self, on_step: OnStep = lambda name, steps: None) -> RoundInputs:
        """Let every player train and submit. UIDs follow the order of joining."""
        now = self.run.round(self.head.round + 1)
        arrivals, manifests = [], {}
        pieces: dict[str, bytes] = {}
        first: list[bytes] = []
        for uid, (name, player) in enumerate(self.players.items()):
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
                    uid=uid,
                    hotkey=player.model.signer.hotkey,
                    registered=0,
                    presence=Presence.TRAINING,
                    manifest=manifest.digest if manifest else None,
                )
            )
        claimed = {stretch.block for manifest in manifests.values() for stretch in manifest.claim}
        return RoundInputs(
            parent=self.head,
            state=self.state,
            round=now.number,
            block_hash=self._hash(now.commit),
            arrivals=arrivals,
            manifests=manifests,
            read=pieces.__getitem__,
            block_hashes={block: self._hash(block) for block in claimed},
        )

    def _hash(self, block: int) -> str:
        return digest_of(canonical([self._seed, block]))

    def _train(
        self, player: Player, now: Round, on_step: Callable[[int], None]
    ) -> tuple[Signed[Manifest] | None, list[bytes]]:
        model, training = player.model, self.run.spec_in(now.number).training
        steps, size = player.pace(training)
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
        """Judge a round, and move every player to its state."""
        draft = self.judge.draft(inputs, self.validator.hotkey)
        self.head, self.state = Head(self.run, seal(draft.record, self.validator)), draft.state
        for player in self.players.values():
            player.model.move_to(self.head, self.state)
        return draft.record


def key_of(seed: int, name: str) -> Key:
    return Key.from_phrase(f"{seed}/{name}")
