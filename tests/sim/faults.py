"""A seed's story: who takes part, and what goes wrong when."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from node.observe.events import Applied, Detail, Event, Judged
from node.protocol.amendments import NOTICE_ROUNDS
from node.protocol.head import REWIND_ROUNDS
from node.protocol.reasons import Status
from node.rehearsal.adversaries import ADVERSARIES
from tests.sim.liars import LIARS
from tests.sim.owner import KEY as OWNER
from tests.sim.owner import Owner
from tests.sim.world import IDLE, MINER, VALIDATOR, Actor, World, cast

FAULTY_ROUNDS = 4
CALM_ROUNDS = 3
_GANGS = (["selective"], ["selective"] * 2, ["selective"] * 3, ["crowder"] * 2)
"""Miners that treat the validators differently."""
_FAULTS = (
    "crash",
    "crash",
    "stop",
    "freeze",
    "partition",
    "delay",
    "throttle",
    "corrupt",
    "chain",
    "hub",
    "disk",
    "turnover",
)


def build(folder: Path, seed: int, miners: int) -> World:
    """Two seeds in five have an owner, who amends the run while the faults go on."""
    random = Random(f"cast {seed}")
    kinds = [VALIDATOR, VALIDATOR, random.choice([VALIDATOR] * 3 + list(LIARS))] + [MINER] * miners
    if random.random() < 0.4:
        kinds += random.choice(_GANGS)
    else:
        kinds.append(random.choice([IDLE, *ADVERSARIES]))
    actors = cast(*kinds)
    for actor in actors:
        # An update takes a miner up to a block to upload, and a validator as long to probe.
        actor.link.bandwidth = random.choice([1, 3]) * (4000 if actor.validates else 700)
        actor.sequence_seconds = random.choice([0, 0.002, 0.01])
    if random.random() < 0.3:
        actors[0].config["training"] = {"enabled": True}
    if random.random() < 0.4:  # One miner cannot be dialled, and may not know it.
        actors[3].link.inbound = False
        actors[3].config["p2p"] = {"inbound": random.random() < 0.5}
    return World(
        folder,
        seed,
        actors,
        lag=random.randint(0, 2),
        owner=OWNER.hotkey if seed % 5 in (1, 2) else None,
        rounds=FAULTY_ROUNDS + CALM_ROUNDS,
        training={
            "overlap_steps": random.choice([0, 1]),
            "min_batch_size": 8,
            "max_batch_size": 160,
        },
        schedule={"miners": random.choice([None, None, 2])},
        exchange={"codec": "thin" if seed % 4 == 3 else "2bit"},
    )


class Story:
    """Draws a seed's faults, plays them, and checks that every honest miner recovers."""

    def __init__(self, world: World, seed: int) -> None:
        self._world, self._random = world, Random(f"faults {seed}")
        self._owners_seed = f"owner {seed}"
        self._busy: set[Actor] = set()
        self.fired: Counter[str] = Counter()

    async def tell(self) -> None:
        world, random = self._world, self._random
        world.promises.forbids_voids = True
        world.start()
        calm, owner = world.round(FAULTY_ROUNDS).tally, Owner(world)
        async with asyncio.TaskGroup() as faults:
            if world.run.spec.owner:
                faults.create_task(owner.meddle(Random(self._owners_seed), calm - 10))
            for _ in range(random.randint(3, 9)):
                start = random.uniform(0, calm - 10)
                length = min(
                    random.choice([2, 10, 40, 150, 350]) * random.uniform(0.5, 1), calm - 5 - start
                )
                faults.create_task(self._fault(random.choice(_FAULTS), start, length))
        # The rounds that the faults and a rewind have cost are made up for.
        rewinding = (NOTICE_ROUNDS + REWIND_ROUNDS + 1) * owner.has_rewound
        await world.finished(world.run.spec.rounds + 2 + FAULTY_ROUNDS + rewinding)
        last = sorted([0, 0, *world.promises.states])[-2]  # The very last record only pays.
        for actor in world.actors:
            verdicts = [event for event in actor.seen(Judged) if event.round == last]
            if actor.kind == MINER and [event.status for event in verdicts] != [Status.SUCCESS]:
                world.promises.broken(
                    f"no progress: {actor.name} is not back in round {last}: {verdicts}"
                )

    async def _fault(self, kind: str, start: float, length: float) -> None:
        await asyncio.sleep(start)
        world, random = self._world, self._random
        free = [
            a
            for a in world.actors
            if a not in self._busy and (kind != "turnover" or a.kind == MINER)
        ]
        if not free:
            return
        count = random.randint(1, max(1, len(free) // 2)) if kind in ("partition", "hub") else 1
        victims = random.sample(free, count)
        self.fired[kind] += 1
        self._busy |= set(victims)
        for actor in victims:
            if kind != "hub":  # The margin is for pauses between retries, which outlast a fault.
                world.promises.disturb(
                    actor.key.hotkey, world.chain.final, world.chain.final + int(length) + 40
                )
        if kind in ("crash", "stop", "disk", "turnover"):
            await self._outage(kind, victims[0], length)
        else:
            with _impaired(kind, victims):
                await asyncio.sleep(length)
        self._busy -= set(victims)

    async def _outage(self, kind: str, actor: Actor, length: float) -> None:
        world = self._world
        await (world.stop if kind == "stop" else world.crash)(actor)
        if kind == "disk":
            self._damage(actor)
        if kind == "turnover":
            uid, length = world.actors.index(actor), max(length, 4)
            world.actors[uid] = actor = Actor(f"{actor.name}-heir", MINER)
            self._busy.add(actor)
            world.register(actor, replace=uid)
            world.promises.turnovers.add(uid)
            world.promises.disturb(
                actor.key.hotkey, world.chain.final, world.chain.final + int(length)
            )
        await asyncio.sleep(length)
        world.start(actor)
        self._busy.discard(actor)

    def _damage(self, actor: Actor) -> None:
        folder = self._world.folder(actor)
        self._world.promises.lost_disk(actor.key.hotkey)
        path = self._random.choice(
            [folder.state, folder.work, folder.steps, folder.database, folder.path]
        )
        if path.is_dir():
            shutil.rmtree(path)
            actor.peer_keys_lost += 1
        elif path.exists():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@contextmanager
def _impaired(kind: str, actors: list[Actor]) -> Iterator[None]:
    changes: dict[str, tuple[str, object]] = {
        "partition": ("side", 1),
        "delay": ("delay", 4.0),
        "throttle": ("bandwidth", 30.0),
        "corrupt": ("corruption", 0.3),
        "chain": ("chain_up", False),
        "hub": ("hub_up", False),
        "freeze": ("side", 0),
    }
    name, value = changes[kind]
    before = [getattr(actor.link, name) for actor in actors]
    for actor in actors:
        setattr(actor.link, name, value)
        if kind == "freeze":
            actor.link.thawed.clear()
    yield
    for actor, old in zip(actors, before, strict=True):
        setattr(actor.link, name, old)
        actor.link.thawed.set()


def simulate(folder: Path, seed: int, miners: int = 3, trace: bool = False) -> Counter[str]:
    """Returns how often each fault fired. Raises if a promise is broken."""
    world = build(folder, seed, miners)

    def show(actor: Actor, event: Event) -> None:
        if not isinstance(event, Detail):
            print(f"{world.chain.final:5} {actor.name:16} {event.text()}")

    if trace:
        world.watchers.append(show)
    story = Story(world, seed)
    world.play(story.tell())
    rewound = any(actor.seen(Applied, outcome="rewound") for actor in world.actors)
    return story.fired + Counter(
        decided=len(world.promises.states), amended=len(world.run.amendments), rewound=rewound
    )
