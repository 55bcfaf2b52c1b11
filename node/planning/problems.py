"""Why a spec would not work for a swarm, each reason with its remedy."""

from collections.abc import Iterator

from node.planning import upkeep
from node.planning.goodput import own_seconds, work
from node.planning.links import seconds_to_carry, transfers
from node.planning.scenario import WRITE_BLOCKS, Scenario

LEAST_BUSY_SHARE = 0.5
"""A device that trains for less of the time than this is a problem, and not just a cost."""
LEAST_PROBED_SHARE = 0.25
"""An update that is not probed is paid for later. With fewer probes, that takes too long."""


def problems(scenario: Scenario) -> list[str]:
    checks = _of_numbers, _of_links, _of_judging, _of_training, _of_the_hub
    return [problem for check in checks for problem in check(scenario)]


def amount(size: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= s), (1e3, "kB")
    )
    return f"{figure(size / scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _of_numbers(scenario: Scenario) -> Iterator[str]:
    miners, scoring = scenario.swarm.miners, scenario.spec.scoring
    if miners > scoring.max_updates:
        yield (
            f"Only {scoring.max_updates} of the {miners} updates are averaged. "
            "Raise scoring.max_updates."
        )
    elif miners > scenario.delivered:
        yield (
            f"The longest round that the chain allows has room for {scenario.delivered} of the "
            f"{miners} updates. Raise schedule.miners."
        )
    if miners < scoring.min_miners:
        yield f"The run waits for {scoring.min_miners} miners. Lower scoring.min_miners."


def _of_links(scenario: Scenario) -> Iterator[str]:
    for each in transfers(scenario):
        if (taken := seconds_to_carry(scenario, each.node, each.size)) > each.seconds:
            remedy = f"Raise {each.key}, or ask" if each.key else "Ask"
            yield (
                f"A {each.node}'s {' and '.join(each.directions)} of {each.what} "
                f"({amount(each.size)}) takes {figure(taken)} s, and has {figure(each.seconds)} s. "
                f"{remedy} for links of {figure(each.mbit)} Mbit/s."
            )


def _of_judging(scenario: Scenario) -> Iterator[str]:
    schedule, judging = scenario.spec.schedule, scenario.judging
    if judging.deciding > (allowed := scenario.seconds(schedule.judge_blocks)):
        yield (
            f"Summing {scenario.judged} updates and trying their step take "
            f"{figure(judging.deciding)} s, and have {figure(allowed)} s. "
            "Raise schedule.judge_blocks, or lower data.held_out."
        )
    if schedule.slot_blocks <= WRITE_BLOCKS:
        yield (
            f"A vote takes {WRITE_BLOCKS} blocks to become final, and has {schedule.slot_blocks}. "
            "Raise schedule.slot_blocks."
        )
    if scenario.probed < LEAST_PROBED_SHARE * scenario.judged:
        yield (
            f"A validator has the time to probe {scenario.probed} of {scenario.judged} updates a "
            "round, so pay and strikes come late. Lower scoring.samples, or raise "
            "schedule.train_blocks."
        )


def _of_training(scenario: Scenario) -> Iterator[str]:
    spec, speeds = scenario.spec, scenario.swarm.speeds
    sizes = spec.training.batch_sizes
    step = sizes[0] * spec.data.sequence_length / min(speeds)
    taken = scenario.submitting + scenario.seconds(WRITE_BLOCKS)
    what = "Encoding, saving and committing an update"
    # A miner that cannot size its batches may begin a step just before it has to stop.
    if len(sizes) == 1 and 0 < work(scenario, min(speeds))[0] < spec.training.inner_steps:
        taken, what = taken + step, f"A slow miner's last step, and then {what.lower()},"
    if taken > (lead := scenario.seconds(spec.schedule.lead_blocks)):
        yield (
            f"{what} take {figure(taken)} s, and have {figure(lead)} s. Raise schedule.lead_blocks."
        )
    if step > own_seconds(scenario):
        yield (
            f"At {figure(min(speeds))} tokens/s, one step takes {figure(step)} s, and a miner has "
            f"{figure(own_seconds(scenario))} s on the newest state. "
            "Lower training.min_batch_size, or raise schedule.train_blocks."
        )
    steps, tokens = work(scenario, max(speeds))
    if steps and (busy := tokens / max(speeds) / scenario.round_seconds) < LEAST_BUSY_SHARE:
        most = spec.training.inner_steps * sizes[-1] * spec.data.sequence_length
        keys = "max_batch_size or inner_steps" if tokens == most else "overlap_steps"
        yield (
            f"At {figure(max(speeds))} tokens/s, a miner trains for {busy:.0%} of the time. "
            f"Raise training.{keys}."
        )


def _of_the_hub(scenario: Scenario) -> Iterator[str]:
    if (commits := upkeep.hub_commits_per_hour(scenario)) > upkeep.HUB_COMMITS_PER_HOUR:
        yield (
            f"A validator makes {figure(commits)} commits an hour, and the Hub allows about "
            f"{upkeep.HUB_COMMITS_PER_HOUR}. Raise schedule.train_blocks."
        )
    if (downloads := max(upkeep.hub_downloads(scenario))) > upkeep.HUB_DOWNLOADS:
        yield (
            f"A node asks the Hub for data {downloads:,} times in five minutes, and it allows "
            f"{upkeep.HUB_DOWNLOADS:,}. Give the nodes a copy of the data, with data.path."
        )
    if (size := upkeep.largest_file_bytes(scenario)) > upkeep.HUB_FILE_BYTES:
        yield (
            f"A checkpoint's momentum is a file of {amount(size)}, and without Xet the Hub takes "
            f"{amount(upkeep.HUB_FILE_BYTES)}. Train fewer parameters, as with a [lora] table."
        )
    stored = upkeep.bounded_hub_bytes(scenario)
    if scenario.spec.is_private and stored > upkeep.HUB_PRIVATE_BYTES:
        yield (
            f"A validator's private repo grows to {amount(stored)} even if it deletes old files, "
            f"and a free account has {amount(upkeep.HUB_PRIVATE_BYTES)}. "
            "Lower checkpoint_every, or buy storage."
        )
