"""Settings with which a run would go through its rounds, and learn little or nothing."""

from collections.abc import Iterator

from node.protocol.spec import Recipe
from node.runs.defaults import usual_rate

MOST_RATE, LEAST_RATE = 10, 1 / 100
"""As multiples of the rate that is usual for a model."""


def obstacles_to_learning(
    spec: Recipe, parameters: int, step_tokens: float | None = None
) -> Iterator[str]:
    """`step_tokens` is the swarm's batch. If no swarm is known, it is what the spec expects."""
    training = spec.training
    usual = usual_rate(parameters, not spec.model.pretrained, bool(spec.lora))
    if not LEAST_RATE <= (ratio := training.learning_rate / usual) <= MOST_RATE:
        effect = "wreck" if ratio > 1 else "hardly move"
        yield (
            f"A rate of {training.learning_rate:g} would {effect} this model. "
            f"Set training.learning_rate to about {usual:g}."
        )
    expected = training.swarm_batch_tokens or (spec.schedule.miners or 1) * spec.step_tokens
    batch, steps = step_tokens or expected, spec.rounds * training.inner_steps
    if batch > (most := largest_useful_batch(batch * steps)):
        yield (
            f"The run takes {steps:,} steps of {batch:,.0f} tokens, so over half of its tokens "
            f"would teach nothing. Take more steps, of under {most:,.0f} tokens: raise "
            "training.inner_steps, and lower the batch sizes or training.swarm_batch_tokens."
        )


def largest_useful_batch(run_tokens: float) -> float:
    """The tokens in a step at which half of a run's tokens are wasted: the critical batch size.

    By the law in "Power Lines" (arXiv 2505.13738), it is 0.0471 D^0.462 sequences of 2,048, where
    D is the tokens that small batches would need for the same loss.
    """
    return float(0.0471 * (run_tokens / 2) ** 0.462 * 2048)
