"""Pay and standing as the chain moves UIDs about: swaps, newcomers and eviction."""

from pathlib import Path

import pytest

from node.chain.keys import Key
from node.config.files import load_recipe
from node.observe.events import Judged, Void
from node.protocol.subnet_fit import START_UP_BLOCKS, sized_for_immunity
from tests.sim.world import Actor, cast
from tests.support import reasons, succeeded, usual_settings

RUNS = Path(__file__).parents[2] / "configs/runs"


async def swap(w, actor):
    """As an operator would: stop the node, swap its hotkey, and start it in the same folder."""
    await w.crash(actor)
    old, actor.key = actor.key, Key.from_phrase(f"after {actor.key.hotkey}")
    w.chain.ledger.swap(old.hotkey, actor.key.hotkey)
    w.promises.enrol(actor.key.hotkey, actor.honest, actor.stake)
    await w.chain.reached(w.chain.ledger.head + 1)
    w.start(actor)


def test_a_swap_keeps_an_honest_miners_pay_and_a_cheats_ban(world):
    w = world("validator", "validator", "miner", "miner", "malformed", rounds=7)
    validator, _, steady, honest, cheat = w.actors

    async def script():
        w.start()
        await w.chain.reached(w.round(4).tally + 2)
        for actor in (honest, cheat):
            await swap(w, actor)
        await w.finished(9)

    w.play(script())
    assert not validator.seen(Void) and succeeded(honest)[-3:] == [5, 6, 7]
    assert [reasons(cheat)[number] for number in (5, 6, 7)] == ["banned"] * 3
    standings = validator.participant.follower.head.standings
    assert standings[honest.key.hotkey].credit == sum(e.credit for e in honest.seen(Judged))
    assert honest.seen(Judged)[-1].weight == pytest.approx(steady.seen(Judged)[-1].weight, abs=0.05)


def test_a_validator_that_trains_is_shown_the_pay_that_the_chain_gives_it(world):
    actors = cast("validator", "validator", "validator", "miner", "miner")
    actors[1].config = {"training": {"enabled": True}}
    w = world(*actors, rounds=4)

    async def script():
        w.start()
        await w.finished(6)
        await w.chain.reached(720)
        return [neuron.incentive for neuron in w.chain.subnet(720).neurons]

    shown = pytest.approx(w.play(script()), abs=1e-4)
    assert [actor.seen(Judged)[-1].weight for actor in actors] == shown
    assert "Train under a second hotkey" in actors[1].seen(Judged, closing=False)[-1].explanation


def test_an_equal_newcomer_outlasts_its_immunity_on_a_full_subnet(world):
    """With the rounds of the largest shipped run, on a subnet with the chain's defaults."""
    actors, newcomer = cast("validator", "miner", "miner", "idle"), Actor("newcomer", "miner")
    settings, llama = usual_settings(), load_recipe(RUNS / "llama-1b.toml")
    phases = {"deliver_blocks": 20, "slots": 1, "slot_blocks": 10}
    phases |= {"share_blocks": 10, "judge_blocks": 10}
    scoring = sized_for_immunity(llama, settings).scoring.model_dump(include={"average_rounds"})
    phases["train_blocks"] = llama.schedule.round_blocks - 60
    w = world(*actors, rounds=60, schedule=phases, scoring=scoring, lag=2)
    w.chain.ledger.change(commit_reveal=True)

    async def script():
        w.start()
        # At the worst time: its start-up ends just after a round has opened.
        await w.chain.reached(w.round(12).opens - START_UP_BLOCKS)
        await w.crash(actors[3])
        w.register(newcomer)
        w.actors[3] = newcomer
        await w.chain.reached(since := w.chain.ledger.head + 1)
        await w.chain.reached(w.round(12).commit)  # The toy would do a round's work in no time.
        w.start(newcomer)
        await w.chain.reached(since + settings.immunity)
        paid = [neuron.incentive for neuron in w.chain.subnet(w.chain.final).neurons]
        return paid, w.chain.ledger.register("stranger", "stranger", 0)

    paid, evicted = w.play(script())
    assert evicted != 3 and paid[3] >= max(paid[1:3])
