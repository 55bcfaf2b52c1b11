"""A swarm of scripts/bench-efficiency as real daemons, with a devnet and a validator."""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

from node.protocol.units import MICRO
from node.rehearsal.swarm import MINER, VALIDATOR, Seat, Swarm
from support.efficiency_runs import Case, spec_of, tables_of


def on_daemons(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_play(case, Path(folder)))


async def _play(case: Case, folder: Path) -> dict[str, Any]:
    seats, spec = [Seat(VALIDATOR), *(Seat(MINER) for _ in range(case.miners))], spec_of(case)
    swarm = Swarm(folder, seats, case.seed, fork=True)
    tables = tables_of(case.model) | spec.model_dump(include={"training", "exchange"})
    recipe = swarm.recipe(Path(case.data), spec.rounds, checkpoint_every=spec.rounds, **tables)
    async with swarm.running(recipe):
        await swarm.start_all()
        await swarm.finish()
    *records, closing = swarm.records()  # The last record only judges the round before it.
    states, accepted = swarm.states(), sum(len(record.accepted) for record in records)
    credit = sum(entry.verdict.credit for r in (*records, closing) for entry in r.entries)
    return {
        "loss": records[-1].loss / MICRO,
        "tokens": accepted * spec.training.inner_steps * spec.step_tokens,
        "paid_tokens": credit,
        "rounds": len(records),
        "rounds_with_one_state": sum(len(set(states[r.round].values())) == 1 for r in records),
    }
