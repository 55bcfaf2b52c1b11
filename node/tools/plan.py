"""Whether some hardware keeps up with a run, and what link it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node.tools.speed import SpeedModel
from node.tools.throughput import Row
from node.training.needs import DEVICE_OVERHEAD, Needs

LINK_SHARE = 0.5
"""The share of a phase that a transfer may take. The rest is for finality and retries."""


@dataclass(frozen=True)
class Hardware:
    """How one kind and number of GPUs would fare in a run."""

    gpu_model: str
    number_gpus: int
    dataset_tokens_per_second: float
    steps_per_round: int
    keeps_up: bool
    gpu_memory_gb: float
    extrapolated: bool
    notes: tuple[str, ...]


def training_seconds(needs: Needs, block_seconds: float) -> float:
    schedule = needs.spec.schedule
    return (schedule.train_blocks - schedule.lead_blocks) * block_seconds


def hardware(
    needs: Needs, name: str, table: Sequence[Row], block_seconds: float
) -> Iterator[Hardware]:
    """Each kind and number of GPUs in the table, at the largest micro-batch that it has run."""
    spec, model = needs.spec, SpeedModel(table)
    length, training = spec.data.sequence_length, spec.training
    measured = [row for row in table if row.dataset_tokens_per_second]
    for gpu, count in sorted({(row.gpu_model, row.number_gpus) for row in measured}):
        alike = [row for row in measured if (row.gpu_model, row.number_gpus) == (gpu, count)]
        most = max(row.batch_size * row.tokens_per_sample for row in alike) // length
        batch = min(training.batch_size, max(count, most))
        asked = Row("lora" if spec.lora else "full", name, gpu, count, length, batch)
        found = model.predict(asked)
        speed = found.dataset_tokens_per_second
        steps = int(speed * training_seconds(needs, block_seconds) / spec.step_tokens)
        steps = min(training.inner_steps, steps + training.overlap_steps * (steps > 0))
        memory = (needs.device(True, False, int(count)) + DEVICE_OVERHEAD) / 1e9
        yield Hardware(
            gpu,
            int(count),
            speed,
            steps,
            steps == training.inner_steps,
            round(memory, 1),
            found.extrapolated,
            found.notes,
        )


def links(needs: Needs, block_seconds: float) -> dict[str, float]:
    """The links that a run needs, in Mbit/s.

    The all-reduce moves an update and an aggregate each way, and has half of the training window.
    """
    schedule, megabits = needs.spec.schedule, needs.update * 8 / 1e6
    deliver = megabits / (LINK_SHARE * schedule.deliver_blocks * block_seconds)
    both = megabits + needs.aggregate * 8 / 1e6
    reduce = both / (LINK_SHARE * schedule.train_blocks / 2 * block_seconds)
    return {
        "miner_upload_mbit": round(max(deliver, reduce), 3),
        "miner_download_mbit": round(reduce, 3),
        "validator_download_mbit": round(deliver * needs.spec.scoring.max_updates, 3),
    }
