"""Rounds in one process, for measuring the judge: the real parts, without the network."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from node.chain.keys import Key, verify
from node.data.corpus import Corpus
from node.devnet.cheats import Copier
from node.mining.local_model import LocalModel
from node.proof.inputs import RoundInputs
from node.proof.judge import Judge
from node.proof.v1 import Prober, RoundBasis
from node.protocol.messages import Presence
from node.protocol.record import Finding, Head, Record
from node.protocol.spec import Recipe
from node.protocol.units import NORM_UNIT
from node.protocol.v1.figures import Probe
from node.protocol.wire import canonical, digest_of, seal
from node.reduce.exchange import Exchange
from node.tools.genesis import create
from node.training.trainer import Trainer


@dataclass(frozen=True)
class Player:
    """A miner in a rehearsal, and the steps that it takes each round."""

    model: LocalModel
    steps: int


class Rehearsal:
    """Plays rounds of local models against the real judge, for benchmarks and tests."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        made = create(recipe, "rehearsal/genesis", folder)
        self.run, self.state, self.model = made.run, made.state, made.model
        self.corpus: Corpus = made.corpus
        self.head = Head(self.run)
        self.exchange = Exchange(recipe.exchange, self.state.layout.size)
        self.judge = Judge(self.run, self.corpus, self.model, verify)
        self.validator = Key.from_phrase(f"{recipe.seed}/validator")
        self.players: dict[str, Player] = {}

    def join(self, name: str, kind: type[LocalModel] = LocalModel, speed: float = 1.0) -> None:
        training = self.run.spec.training
        trainer = Trainer(deepcopy(self.model), training)
        key = Key.from_phrase(f"{self.run.spec.seed}/{name}")
        model = kind(key, trainer, self.corpus, self.head, self.state)
        self.players[name] = Player(model, round(training.inner_steps * speed))

    def leave(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.players[name]

    def inputs(self) -> RoundInputs:
        """Let every player train and submit. UIDs follow the order of joining."""
        now = self.run.spec.schedule.round(self.head.round + 1)
        data_hash, seed = (
            digest_of(canonical([self.run.spec.seed, b])) for b in (now.opens, now.commit)
        )
        arrivals, manifests = [], {}
        blobs: dict[str, bytes] = {}
        first: list[bytes] = []
        for uid, player in enumerate(self.players.values()):
            model = player.model
            if isinstance(model, Copier) and first:  # An accomplice: it sees this round's update.
                model.loot = self.exchange.decode_all(first)
            # A banned miner's update is never opened, so there is no need to spend time on it.
            banned = self.head.standing(model.signer.hotkey, 0).banned_until >= now.number
            while model.steps < (0 if banned else player.steps):
                model.step(now.number, now.opens, data_hash)
            submission, pieces = model.submit(now.number)
            first = first or pieces
            manifest = submission.manifest
            manifests[manifest.digest] = manifest.body
            blobs |= dict(zip(manifest.body.pieces, pieces, strict=True))
            arrivals.append(
                Finding(
                    uid=uid,
                    hotkey=model.signer.hotkey,
                    registered=0,
                    presence=Presence.TRAINING,
                    manifest=manifest.digest,
                )
            )
        read, hashes = blobs.__getitem__, {now.opens: data_hash}
        return RoundInputs(
            self.head, self.state, now.number, seed, arrivals, manifests, read, hashes
        )

    def play(self) -> Record:
        draft = self.judge.draft(self.inputs(), self.validator.hotkey)
        self.head, self.state = Head(self.run, seal(draft.record, self.validator)), draft.state
        for player in self.players.values():
            player.model.move_to(self.head, self.state)
        return draft.record

    def probe_honest(self, batch_size: int, draws: int) -> list[Probe]:
        """Probes of one honest round at another batch size, from the current state."""
        training = self.run.spec.training.model_copy(update={"batch_size": batch_size})
        run = replace(self.run, spec=self.run.spec.model_copy(update={"training": training}))
        trainer = Trainer(deepcopy(self.model), training, micro_batch=32)
        veteran = next(iter(self.players.values())).model
        trainer.set_optimizer_state(veteran.trainer.optimizer_state())
        model = LocalModel(
            veteran.signer, trainer, self.corpus, Head(run, self.head.record), self.state
        )
        hashes = {0: digest_of(canonical(batch_size))}
        for _ in range(training.inner_steps):
            model.step(self.head.round + 1, 0, hashes[0])
        submission, pieces = model.submit(self.head.round + 1)
        update, prober = self.exchange.decode_all(pieces), Prober(run, self.corpus, self.model)
        norm = round(float(np.linalg.norm(update)) * NORM_UNIT)
        settings = (RoundBasis(self.state, str(seed), hashes, norm) for seed in range(draws))
        return [prober.probe(each, submission.manifest.body, update, norm) for each in settings]
