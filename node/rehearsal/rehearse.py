"""The run behind `muster rehearse`: an owner's spec, played by a few miners in one process."""

import tempfile
from collections.abc import Callable, Sequence, Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from node.hub.client import HubClient
from node.protocol.errors import ConfigError
from node.protocol.figures import Probe
from node.protocol.record import Record
from node.protocol.spec import Recipe
from node.protocol.units import MICRO
from node.rehearsal.diagnosis import MINER, Played, problems_of
from node.rehearsal.in_process import Rehearsal, key_of
from node.rehearsal.kinds import CHEATS
from node.rehearsal.rate_trials import try_rates
from node.rehearsal.summary import round_summaries
from node.runs.provable import obstacle_to_proof
from node.training.devices import any_device, free_memory, has_bf16

BYTES_PER_PARAMETER = 20
"""Of one player: its weights, its optimizer's state, its error feedback and its last update."""
PROGRESS_SECONDS = 10
Say = Callable[[str], None]


@dataclass(frozen=True)
class Cast:
    """Who plays, and for how long."""

    miners: int
    adversaries: Sequence[str]
    rounds: int
    seed: int
    tries_rates: bool = True

    @property
    def kinds(self) -> list[str]:
        """By UID."""
        return [MINER] * self.miners + list(self.adversaries)


def rehearse(recipe: Recipe, cast: Cast, data_hub: HubClient, say: Say) -> dict[str, Any]:
    """Play the run's first rounds, tell `say` of the progress, and return the summary."""
    say("Reading the data, building the model and measuring its loss")
    game, kinds = _set_up(recipe, cast, data_hub), cast.kinds
    spec = game.run.spec
    say(f"round 0  loss {spec.genesis.loss / MICRO:.4f}")
    records, states, seconds = [], {}, []
    game.last_round = min(cast.rounds, spec.rounds)
    probes: dict[int, Probe] = {}
    for number in range(1, game.last_round + 1):
        records.append(record := game.decide(game.inputs(_step_reporter(say, number), probes)))
        states[number] = {p.uid: p.model.state.digest for p in game.players.values()}
        say(_line(record))
        started, probes = monotonic(), game.probe()
        seconds.append(monotonic() - started)
    records.append(game.close(probes))
    sequences = len(game.corpus) if isinstance(game.corpus, Sized) else None
    is_untested = recipe.scoring.test_work and not spec.scoring.test_work
    obstacle = obstacle_to_proof(spec, game.sources) if is_untested else None
    played = Played(spec, kinds, records, min(seconds), sequences, obstacle)
    problems, trials = problems_of(played), None
    if cast.tries_rates:
        game.leave(game.players)  # The trials need their memory.
        bf16, rounds = has_bf16(any_device()), len(played.records)
        trials = try_rates(game.made, cast.miners, rounds, cast.seed, bf16, say)
        problems += trials.problems(rounds / spec.rounds)
    return {
        "nodes": {str(uid): kind for uid, kind in enumerate(kinds)},
        "initial_loss": spec.genesis.loss / MICRO,
        "rounds": round_summaries(records, states, is_closed=True),
        "proof": asdict(played.proof),
        "judging": asdict(played.judging) | {"device": str(game.model.device)},
        "pay": {str(uid): played.pay(uid) for uid in range(len(kinds))},
        "trials": trials and asdict(trials),
        "problems": problems,
    }


def _set_up(recipe: Recipe, cast: Cast, data_hub: HubClient) -> Rehearsal:
    names = [f"UID {uid} ({kind})" for uid, kind in enumerate(cast.kinds)]
    if recipe.scoring.trusted:  # The honest players stand in for the owner's partners.
        partners = tuple(key_of(cast.seed, name).hotkey for name in names[: cast.miners])
        scoring = recipe.scoring.model_copy(update={"trusted": partners})
        recipe = recipe.model_copy(update={"scoring": scoring})
    with tempfile.TemporaryDirectory() as folder:
        bf16, miners = has_bf16(any_device()), recipe.schedule.miners or cast.miners
        game = Rehearsal(recipe, Path(folder), data_hub, bf16, cast.seed, miners)
    each = BYTES_PER_PARAMETER * game.run.spec.genesis.parameters
    # The judge needs about as much as one more player.
    if len(names) > (fitting := free_memory(game.model.device) // each - 1):
        advice = f"{fitting} would fit" if fitting > 0 else "use a machine with more memory"
        raise ConfigError(f"each of the {len(names)} miners needs {each / 1e9:.2g} GB: {advice}")
    for name, kind in zip(names, cast.kinds, strict=True):
        game.join(name) if kind == MINER else game.join(name, CHEATS[kind])
    return game


def _step_reporter(say: Say, round_number: int) -> Callable[[str, int], None]:
    said = monotonic()

    def report(name: str, steps: int) -> None:
        nonlocal said
        if monotonic() - said > PROGRESS_SECONDS:
            say(f"round {round_number}  {name} is at step {steps}")
            said = monotonic()

    return report


def _line(record: Record) -> str:
    paid = sum(entry.verdict.credit > 0 for entry in record.entries)
    return (
        f"round {record.round}  loss {record.loss / MICRO:.4f}  {record.outcome}  "
        f"{len(record.accepted)} of {len(record.entries)} averaged, {paid} paid for earlier rounds"
    )
