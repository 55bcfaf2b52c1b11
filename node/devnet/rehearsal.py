"""Rounds in one process, for measuring the judge: real workers and examiner, without the network."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from node.chain.keys import Key, verify
from node.data.corpus import Corpus
from node.devnet.cheats import Copier
from node.proof.examiner import Docket, Examiner
from node.proof.prober import Prober
from node.protocol.messages import Presence
from node.protocol.record import Finding, Head, Record
from node.protocol.spec import Recipe
from node.protocol.wire import canonical, digest, seal
from node.reduce.exchange import Exchange
from node.roles.worker import Worker
from node.tools.genesis import create
from node.training.trainer import Trainer


@dataclass(frozen=True)
class Player:
    worker: Worker
    steps: int


class Rehearsal:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        made = create(recipe, folder)
        self.run, self.state, self.model = made.run, made.state, made.model
        self.corpus: Corpus = made.corpus
        self.head = Head(self.run)
        self.exchange = Exchange(recipe.exchange, self.state.layout.size)
        self.examiner = Examiner(self.exchange, Prober(self.run, self.corpus, self.model), verify)
        self.validator = Key.from_phrase(f"{recipe.seed}/validator")
        self.players: dict[str, Player] = {}

    def join(self, name: str, kind: type[Worker] = Worker, speed: float = 1.0) -> None:
        training = self.run.spec.training
        trainer = Trainer(deepcopy(self.model), training)
        key = Key.from_phrase(f"{self.run.spec.seed}/{name}")
        worker = kind(key, trainer, self.corpus, self.head, self.state)
        self.players[name] = Player(worker, round(training.inner_steps * speed))

    def leave(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.players[name]

    def docket(self) -> Docket:
        """Let every player train and submit. UIDs follow the order of joining."""
        now = self.run.spec.schedule.round(self.head.round + 1)
        data_hash, seed = (
            digest(canonical([self.run.spec.seed, b])) for b in (now.opens, now.commit)
        )
        arrivals, manifests, blobs = [], {}, {}
        first: list[bytes] = []
        for uid, player in enumerate(self.players.values()):
            worker = player.worker
            if isinstance(worker, Copier) and first:  # An accomplice: it sees this round's update.
                worker.loot = self.exchange.decode_all(first)
            while worker.steps < player.steps:
                worker.step(now.opens, data_hash)
            submission, pieces = worker.submit(now.number)
            first = first or pieces
            manifest = submission.manifest
            manifests[manifest.digest] = manifest.body
            blobs |= dict(zip(manifest.body.pieces, pieces, strict=True))
            arrivals.append(
                Finding(
                    uid=uid,
                    hotkey=worker.signer.hotkey,
                    registered=0,
                    presence=Presence.TRAINING,
                    manifest=manifest.digest,
                )
            )
        read, hashes = blobs.__getitem__, {now.opens: data_hash}
        return Docket(self.head, self.state, now.number, seed, arrivals, manifests, read, hashes)

    def play(self) -> Record:
        draft = self.examiner.draft(self.docket(), self.validator.hotkey)
        self.head, self.state = Head(self.run, seal(draft.record, self.validator)), draft.state
        for player in self.players.values():
            player.worker.settle(self.head, self.state)
        return draft.record
