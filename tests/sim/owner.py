"""A simulated run's owner, who posts amendments on the Hub, and the seeds that have one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from typing import Any

from node.chain.keys import Key, verify
from node.protocol.adoption import adopt, next_amendment
from node.protocol.amendments import DATA_PIN
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.sizing import Course
from node.protocol.wire import seal
from node.publishing.notices import path_of
from node.results.decided_rounds import DecidedRounds
from node.results.published import Published
from node.runs.rewinding import Earlier
from tests.sim import toy
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.world import World

KEY = Key.from_phrase("the simulated owner")


class Owner:
    """Numbers each amendment after those that the validators have adopted, and its own since."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._posted: Run = world.run.on(Course())
        self.has_rewound = False

    def sign(self, changes: dict[str, Any], at: int = 0, rival: bool = False, rewind=None) -> bytes:
        """A `rival` takes the number of the last amendment, which is an owner's worst mistake."""
        adopted, posted = self._world.run.amendments, self._posted.amendments
        signed = [each.signed for each in posted]
        if signed[: len(adopted)] != [each.signed for each in adopted]:
            posted = adopted
        run = self._posted.amended(posted[: len(posted) - rival])
        raw = seal(next_amendment(run, changes, at, rewind), KEY).raw
        self._posted = adopt(run, 0, [raw.decode()], verify)
        return raw

    def amend(self, changes: dict[str, Any], at: int = 0, rival: bool = False, rewind=None) -> None:
        raw = self.sign(changes, at, rival, rewind)
        self.post(len(self._posted.amendments), raw)

    async def rewind(self, choose: Callable[[Head], int], changes: dict[str, Any]) -> Head:
        """Go back to the round that is chosen by the newest head, as `muster amend` does."""
        world, run = self._world, self._world.run.on(Course())
        hub, scratch = SimHub(world.repos, Link()), Path(mkdtemp(dir=world.root))
        published = Published(hub, run, scratch)
        await published.add([f"{a.name}/model" for a in world.actors if a.validates and a.honest])
        rounds = DecidedRounds(run, None, published, scratch)
        newest = await rounds.newest()
        earlier = await Earlier.find(rounds, newest, choose(newest))
        await earlier.publish(hub, run, KEY, lambda _: None)
        self.amend(changes, rewind=earlier.head.as_rewind())
        self.has_rewound = True
        return earlier.head

    def post(self, number: int, raw: bytes) -> None:
        refs = self._world.repos[toy.REPO]
        refs["main"] = refs["main"] | {path_of(self._world.run, number): raw}

    async def meddle(self, random: Random, blocks: float) -> None:
        """Make a few amendments within this time, some of them in place of the one before.

        One owner in two also tries to rewind the run.
        """
        validators = [actor.key.hotkey for actor in self._world.actors if actor.validates]
        honest = [a.key.hotkey for a in self._world.actors if a.validates and a.honest]
        choices: list[Callable[[], dict[str, Any]]] = [
            lambda: {"training.learning_rate": random.choice([0.03, 0.04])},
            lambda: {"training.batch_size": random.choice([8, 10, 12])},
            lambda: {"exchange.outer_momentum": random.choice([0.3, 0.5])},
            lambda: {"schedule.train_blocks": random.choice([34, 47, 70])},
            lambda: {"schedule.slot_blocks": random.choice([11, 14])},
            lambda: {DATA_PIN: toy.corpus(random.randrange(toy.CORPORA)).digest},
            lambda: dict.fromkeys(
                ("validators.first", "validators.allowed"), random.choice([honest, validators])
            ),
        ]
        count = random.randint(2, 5)
        rewinds_at = random.randrange(2 * count)
        for index in range(count):
            await asyncio.sleep(random.uniform(0, blocks / count))
            if index == rewinds_at:
                with suppress(ConfigError, Unavailable):  # Too little may be published yet.
                    await self.rewind(lambda head: random.randrange(head.round or 1), {})
            rival = bool(self._posted.amendments) and random.random() < 0.3
            self.amend(random.choice(choices)() | random.choice(choices)(), rival=rival)
