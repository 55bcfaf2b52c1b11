"""Turns an edited run spec into the next amendment, and says what it would do."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from node.chain.keys import Key, is_address, verify
from node.daemon.equipment import data_access, data_hub
from node.data import pinning
from node.data.opening import own_place
from node.data.pinning import PinnedSource
from node.devnet.access import Change
from node.protocol import subnet_fit
from node.protocol.adoption import adopt, next_amendment
from node.protocol.amendments import (
    DATA_PIN,
    NOTICE_ROUNDS,
    Amendment,
    changes_between,
    refuse_fixed,
)
from node.protocol.errors import ConfigError, Malformed, MusterError
from node.protocol.outlook import changes_of, describe, describe_rewind
from node.protocol.run import Run
from node.protocol.spec import RAO_PER_TAO, Recipe, RunSpec
from node.protocol.tally import eligible
from node.protocol.timeline import amended_spec
from node.protocol.wire import Signed, seal
from node.publishing import notices, shared_data
from node.runs import blocking, privacy, provable
from node.runs.data_sharing import ONLY_TOKENS, saved
from node.runs.defaults import as_published
from node.runs.learning import obstacles_to_learning
from node.runs.live import Live
from node.runs.opened_run import OpenedRun
from node.runs.owner_data import require_end_token
from node.runs.rewinding import Earlier

NOTABLE_RATE_CHANGE = 0.02
_BEARS_ON_PROOF = (
    *("data.", DATA_PIN, "public", "scoring.trusted"),
    *("training.inner_steps", "training.batch_size"),
)


@dataclass(frozen=True)
class Draft:
    """A signed amendment that is not yet posted."""

    amendment: Signed[Amendment]
    run: Run
    """As the amendment leaves it."""
    holds_from: int
    """If the round that is open adopts it."""
    differences: list[str]
    notes: list[str]
    files: Mapping[str, Path]
    """Local data for the devnet to hand to the partners."""
    access: Change
    """What the devnet is to withdraw and restore."""
    earlier: Earlier | None
    """The round that it rewinds to."""


async def draft(
    opened: OpenedRun,
    key: Key,
    live: Live,
    recipe: Recipe,
    at: int | None,
    same_data: bool,
    earlier: Earlier | None = None,
) -> Draft | None:
    """None if the recipe is what the run already has, or will have."""
    if live.head.final:
        raise ConfigError(
            f"the run ended in round {live.head.round}: start a new one from its last checkpoint"
        )
    if at is not None and at < live.round:
        raise ConfigError(f"--at {at} is in the past, as round {live.round} is open")
    old, rewind = (
        _written(live.run, live.run.stages[-1].first),
        earlier.head.as_rewind() if earlier else None,
    )
    recipe = subnet_fit.sized_for_immunity(recipe, live.settings)  # As `muster genesis` did.
    recipe = as_published(recipe, old)
    if recipe.public is None and await _stays_private(opened, old, recipe, same_data):
        recipe = recipe.model_copy(update={"public": False})
    try:
        new, sources = await asyncio.to_thread(_as_published, opened, recipe, old, same_data)
        new, notes = _with_pay_settled(live.run, old, new, sources)
        if at is not None and not (
            rewind or changes_between(old, new)
        ):  # Planned changes come forward.
            old = _written(live.run, max(at, live.round + NOTICE_ROUNDS))
        if not ((changes := changes_between(old, new)) or rewind):
            return None
        signed = seal(next_amendment(live.run, changes, at or 0, rewind), key)
        after = adopt(live.run, live.round, [signed.raw.decode()], verify)
    except Malformed as error:
        raise ConfigError(str(error)) from None
    first = after.amendments[-1].holds_from
    _check_hotkeys(new)
    if after.is_private:
        await opened.hub.refuse_public(opened.run.spec.genesis.repo)
    if any(name.startswith("validators.") or name == "blocked" for name in changes):
        _check_validators(after, live, first)
    notes += _notes(live, after, first, at)
    if any(name.startswith(("schedule.", "scoring.average_rounds")) for name in changes):
        found = [
            *subnet_fit.to_schedule(new, live.settings),
            *subnet_fit.to_lag(new, live.settings),
        ]
        subnet_fit.require_none_fatal(found)
        notes += [f"Warning: {objection.cause}. {objection.remedy}" for objection in found]
    if any(name.startswith("training.") or name == "rounds" for name in changes):
        notes += [f"Problem: {each}" for each in obstacles_to_learning(new, old.genesis.size)]
    known = {own_place(source) for spec in live.specs_ahead for source in spec.data.mix}
    fresh = [source for source in sources if source.path and own_place(source.spec) not in known]
    files: dict[str, Path] = {}
    shares = fresh and await shared_data.is_shared(opened.hub, opened.config, opened.run)
    for source in fresh:
        if shares:
            files |= await asyncio.to_thread(saved, source.spec, source.corpus, opened.scratch)
            notes.append(f"The devnet will serve {source.spec.name}: {ONLY_TOKENS}")
        else:
            notes.append(
                f"Each node needs a copy of {source.path} in its data folder by then, or it sits "
                f"out. Beside an older version, put it in the subfolder {own_place(source.spec)}."
            )
    access, blocked = Change(), (live.run.stages[-1].spec.blocked, new.blocked)
    if opened.config.network.startswith("http"):
        access = blocking.change_between(*blocked)
        notes += blocking.notes(*blocked)
    lines = describe_rewind(rewind) + describe(old, new)
    return Draft(signed, after, first, lines, notes, files, access, earlier)


def so_far(live: Live) -> Iterator[str]:
    """A line for each amendment."""
    for change in changes_of(live.run):
        adopted = change.number <= len(live.head.run.amendments)
        state = f"holds from round {change.holds_from}" if adopted else "is not adopted yet"
        yield f"Amendment {change.number} {state}: {'; '.join(change.lines)}"


def require_current(ready: Draft, live: Live) -> None:
    """Raises if the run has ended, or has been amended, since the draft was made."""
    number = ready.amendment.body.number
    if live.head.final or len(live.run.amendments) != number - 1:
        raise MusterError("the run has ended or been amended meanwhile, so nothing was published")


async def publish(opened: OpenedRun, ready: Draft, say: Callable[[str], None]) -> None:
    """The data comes before the amendment, so that no node learns of that and finds none.

    Access is withdrawn before both, so that a blocked partner gets none of the new data.
    """
    config = opened.config
    if left_to_do := await blocking.enforce(config.network, config.chain_token, ready.access):
        say(left_to_do)
    await shared_data.push(opened.hub, opened.run, ready.files)
    if ready.earlier:
        await ready.earlier.publish(opened.hub, ready.run, opened.owners_key(), say)
    number = ready.amendment.body.number
    await notices.post(opened.hub, ready.run, number, ready.amendment.raw, opened.scratch)


async def _stays_private(opened: OpenedRun, old: RunSpec, recipe: Recipe, same_data: bool) -> bool:
    """Whether `public = false` is to be pinned, as `muster genesis` would. Only `true` ends it."""
    if old.public is False:
        return True
    if same_data or recipe.is_private:
        return False
    return await privacy.has_private_data_set(recipe.data, data_hub(opened.config))


def _written(run: Run, round_number: int) -> RunSpec:
    return amended_spec(run.spec, run.amendments, round_number)


def _as_published(
    opened: OpenedRun, recipe: Recipe, old: RunSpec, same_data: bool
) -> tuple[RunSpec, list[PinnedSource]]:
    """The recipe with all that `muster genesis` would pin, and the sources that were read."""
    model = {
        name: Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
        for name, value in recipe.model
    }
    model["revision"] = recipe.model.revision or old.model.revision
    start = recipe.schedule.start_block
    pinned = {
        "model": recipe.model.model_copy(update=model),
        "schedule": recipe.schedule.model_copy(
            update={"start_block": old.schedule.start_block if start is None else start}
        ),
        "data": old.data.model_copy(update={"sequence_length": recipe.data.sequence_length}),
    }
    refuse_fixed(old, new := old.model_copy(update=dict(recipe) | pinned))  # Before the slow part.
    if same_data:
        return new, []
    data = pinning.pin(recipe.data, opened.tokenizer(), data_access(opened.config, None), old.data)
    require_end_token(data, old.genesis.byte_tokens or old.genesis.separator is not None)
    genesis = old.genesis.model_copy(update={"data": data.corpus.digest})
    return new.model_copy(update={"data": data.spec, "genesis": genesis}), data.sources


def _with_pay_settled(
    run: Run, old: RunSpec, new: RunSpec, sources: list[PinnedSource]
) -> tuple[RunSpec, list[str]]:
    """Unless the owner sets it, `scoring.test_work` changes only with what a proof depends on.

    It is then settled as `muster genesis` would. The notes tell the owner if the tests end.
    """
    if "test_work" in new.scoring.model_fields_set:
        return new, []
    obstacle, was_tested = provable.obstacle_to_proof(new, sources), old.scoring.test_work
    if not any(key.startswith(_BEARS_ON_PROOF) for key in changes_between(old, new)):
        scoring = new.scoring.model_copy(update={"test_work": was_tested})
    else:
        if not (obstacle or sources or was_tested):
            obstacle = "the data was not read, and may still be too small for a proof"
        is_private = new.is_private or (run.is_private and not new.public)
        scoring = provable.settled(new.scoring, obstacle, is_private)
    notes = [provable.untested_note(obstacle)] if was_tested and not scoring.test_work else []
    return new.model_copy(update={"scoring": scoring}), notes


def _check_hotkeys(spec: RunSpec) -> None:
    for name, hotkeys in spec.hotkey_lists.items():
        for hotkey in hotkeys:
            if not is_address(hotkey):
                raise ConfigError(f"{name}: {hotkey} is not an SS58 address")


def _check_validators(after: Run, live: Live, first: int) -> None:
    """A run without validators could never adopt the amendment that would mend it."""
    spec = after.spec_in(first)
    able = {neuron.hotkey: neuron for neuron in live.subnet.neurons if eligible(spec, neuron)}
    wanted, before = spec.validators, live.run.spec_in(first).validators
    for hotkey in wanted.first:
        if hotkey not in able and (hotkey not in before.first or not able.keys() & wanted.first):
            raise ConfigError(f"validators.first: {hotkey} lacks a permit or validators.min_stake")
    if (stake := sum(n.stake for n in able.values()) / RAO_PER_TAO) < wanted.min_deciding_stake:
        raise ConfigError(
            f"validators.min_deciding_stake is over the {stake:g} that all the run's validators "
            "have, so no round would ever be decided again"
        )


def _notes(live: Live, after: Run, first: int, at: int | None) -> Iterator[str]:
    """What the differences alone would not tell the owner."""
    old, new = live.run.spec_in(first), after.spec_in(first)
    if not live.head.record and live.round > NOTICE_ROUNDS:
        yield "No published record was found. Only running validators can adopt an amendment."
    if live.unusable:
        yield f"It replaces a posted amendment that validators cannot adopt: {live.unusable}."
    if live.run.is_private and not after.is_private:
        yield (
            "The run becomes public, with all that it has learned so far. Repos that exist stay "
            "private until you change that on the Hub."
        )
    if after.is_private and not live.run.is_private:
        yield "The run becomes private. Nodes whose own repos are public stop pushing to them."
    if at is not None and at < first:
        yield f"Round {at} is too soon: nodes need {NOTICE_ROUNDS} rounds' notice."
    for number, earlier in enumerate(live.run.amendments, 1):
        both = earlier.amendment.body.changes.keys() & after.amendments[-1].amendment.body.changes
        if earlier.holds_from > first and both:
            yield f"It overrides {', '.join(sorted(both))} of amendment {number}, which lies ahead."
    progress = live.head.progress + (0 if old.paused else max(0, first - 1 - live.head.round))
    if rewind := after.amendments[-1].amendment.body.rewind:
        yield "Nobody trains in that round. What was learned since is dropped, and credit stays."
        progress = rewind.learned
    if progress >= old.rounds and not old.paused:
        extends = new.rounds > old.rounds
        yield "The run's rounds may be used up by then" + (
            ". If a record adopts this in time, the run waits for it." if extends else "."
        )
    elif new.ended or progress >= new.rounds:
        yield "The run will end, and cannot be resumed afterwards."
    else:
        was, will = (
            spec.training.rate(progress * spec.training.inner_steps, spec.rounds)
            for spec in (old, new)
        )
        if abs(will - was) > NOTABLE_RATE_CHANGE * was:
            yield f"In that round, the learning rate is about {will:.3g} in place of {was:.3g}."
    if old.paused and new.paused:
        yield "The run stays paused."
