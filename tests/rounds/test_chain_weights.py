"""A validator keeps its weights on chain, whatever happens to the run."""

import pytest

from node.devnet.writes import Writes
from node.observe.events import Alert, Judged, PayEnds, Trouble, Void, WeightsSet
from node.protocol.rewards import same_weights
from node.protocol.schedule import EPOCH_BLOCKS
from tests.sim.world import Actor
from tests.support import play_through, play_until

CUTOFF = 360


def paid(w):
    return [neuron.incentive for neuron in w.chain.subnet(w.chain.final).neurons]


async def longest_without_weights(w, until):
    longest = 0
    while (block := w.chain.final) < until:
        longest = max(longest, block - w.chain.subnet(block).neurons[0].weights_block)
        await w.chain.reached(block + 5)
    return longest


@pytest.mark.parametrize("commit_reveal", [False, True])
def test_weights_are_renewed_through_ten_void_rounds(world, commit_reveal):
    w = world("validator", "validator", "miner", rounds=30, validators={"active_rounds": 30})
    w.chain.ledger.change(activity_cutoff=CUTOFF, commit_reveal=commit_reveal)

    async def script():
        w.start()
        await w.chain.reached(w.round(4).tally + 10)
        await w.crash(w.actors[1])
        return await longest_without_weights(w, w.round(15).tally), paid(w)

    assert w.play(script()) == (pytest.approx(CUTOFF // 2, abs=20), [0, 0, 1])
    assert len(w.actors[0].seen(Void)) >= 10


def test_a_validator_stays_active_while_nobody_has_earned_anything(world):
    w = world("validator", "idle")
    w.chain.ledger.change(activity_cutoff=CUTOFF)

    async def script():
        w.start()
        return await longest_without_weights(w, 2 * CUTOFF), paid(w)

    assert w.play(script()) == (pytest.approx(CUTOFF // 2, abs=20), [0, 0])
    assert "they pay nobody" in w.actors[0].seen(WeightsSet)[-1].check


def test_a_runs_last_weights_pay_until_the_cutoff_and_a_restart_does_not_renew_them(world):
    w = world("validator", "miner", rounds=4)
    w.chain.ledger.change(activity_cutoff=2 * CUTOFF)
    validator = w.actors[0]

    async def script():
        w.start()
        await w.finished(7)
        (ends,) = validator.seen(PayEnds)
        await w.chain.reached(ends.block)
        assert paid(w) == [0, 1] == [0, w.actors[1].seen(Judged)[-1].weight]
        w.start(validator)
        await w.chain.reached(ends.block + CUTOFF + 20)
        assert validator.task.done() and paid(w) == [0, 0]

    w.play(script())
    assert len(validator.seen(PayEnds)) == 1


def test_under_commit_reveal_a_later_round_reads_the_weights_back(world):
    w = world("validator", "miner", rounds=6)
    w.chain.ledger.change(commit_reveal=True)
    play_through(w)
    first, *_, last = w.actors[0].seen(WeightsSet)
    assert first.check == "committed, to be revealed" and "are revealed and read back" in last.check


def test_weights_that_the_chain_drops_in_silence_raise_an_alert(world, monkeypatch):
    monkeypatch.setattr(Writes, "reveal", lambda writes: writes.state["hidden"].clear())
    w = world("validator", "miner", rounds=20)
    w.chain.ledger.change(commit_reveal=True)
    play_until(w, 15)
    assert "were revealed" in w.actors[0].seen(Alert)[0].error


@pytest.mark.parametrize("commit_reveal", [False, True])
def test_evicting_paid_miners_raises_no_alert(world, commit_reveal):
    """The chain zeroes the weights on a recycled UID, so they never read back as they were set.

    Hidden weights are revealed at an epoch, so that is when a miner is evicted under commit-reveal.
    The last miner leaves early, and its fading share makes each round's weights unlike any other's.
    """
    w = world("validator", "miner", "miner", "miner", rounds=30, scoring={"average_rounds": 100})
    w.chain.ledger.change(commit_reveal=commit_reveal)
    tallies = [w.round(number).tally + 2 for number in range(4, 24, 2)]
    epochs = range(EPOCH_BLOCKS, w.round(28).tally, EPOCH_BLOCKS)

    async def script():
        w.start()
        await w.chain.reached(w.round(3).tally)
        await w.crash(w.actors[3])
        for block in epochs if commit_reveal else tallies:
            await w.chain.reached(block)
            await w.crash(w.actors[2])
            w.actors[2] = Actor(f"heir-{block}", "miner")
            w.register(w.actors[2], replace=2)
            w.promises.turnovers.add(2)
            w.promises.disturb(w.actors[2].key.hotkey, w.chain.final, w.chain.final + 10)
            await w.chain.reached(w.chain.final + 4)
            w.start(w.actors[2])

    w.play(script())
    assert not w.actors[0].seen(Alert) and not w.actors[0].seen(Trouble, task="setting weights")
    assert "read back" in " ".join(event.check for event in w.actors[0].seen(WeightsSet)[-6:])


def test_weights_read_back_without_a_recycled_uid():
    assert same_weights({1: 0.25, 2: 0.25, 3: 0.5}, {1: 0.5, 2: 0.5}, recycled={3})
    assert same_weights({1: 0.5, 3: 0.5}, {1: 0.5, 3: 0.5}, recycled={3})
    assert not same_weights({1: 0.25, 2: 0.25, 3: 0.5}, {1: 0.5, 2: 0.5})
    assert not same_weights({1: 0.25, 2: 0.25, 3: 0.5}, {1: 1.0}, recycled={3})
