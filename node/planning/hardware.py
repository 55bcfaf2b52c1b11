"""How the GPUs of a table of throughput would fare in a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node.planning.goodput import averaged_tokens, work
from node.planning.scenario import Scenario
from node.planning.speed import Prediction, SpeedModel
from node.planning.throughput import Row
from node.protocol.spec import Recipe
from node.training.needs import Needs

Machines = dict[tuple[str, int], Prediction]
"""The speed of each kind and number of GPUs."""


@dataclass(frozen=True)
class Hardware:
    """One kind and number of GPUs, as a miner."""

    gpu_model: str
    number_gpus: int
    dataset_tokens_per_second: float
    steps_per_round: int
    keeps_up: bool
    goodput: float
    gpu_memory_gb: float
    extrapolated: bool
    notes: tuple[str, ...]


def machines(spec: Recipe, name: str, table: Sequence[Row]) -> Machines:
    """Each is taken at the largest micro-batch that it has run."""
    model, length, most = SpeedModel(table), spec.data.sequence_length, dict[tuple[str, int], int]()
    for row in table:
        if row.dataset_tokens_per_second:
            kind = row.gpu_model, int(row.number_gpus)
            most[kind] = max(
                most.get(kind, 0), int(row.batch_size * row.tokens_per_sample // length)
            )
    method, largest = "lora" if spec.lora else "full", spec.training.batch_sizes[-1]
    return {
        (gpu, count): model.predict(
            Row(method, name, gpu, count, length, min(largest, max(count, batch)))
        )
        for (gpu, count), batch in sorted(most.items())
    }


def hardware(scenario: Scenario, needs: Needs, found: Machines) -> Iterator[Hardware]:
    for (gpu, count), prediction in found.items():
        speed = prediction.dataset_tokens_per_second
        steps, _ = work(scenario, speed)
        yield Hardware(
            gpu,
            count,
            speed,
            steps,
            steps == scenario.spec.training.inner_steps,
            round(averaged_tokens(scenario, speed) / (speed * scenario.round_seconds), 3),
            needs.gpu_gb(True, False, count),
            prediction.extrapolated,
            prediction.notes,
        )
