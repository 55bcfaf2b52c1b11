"""The arithmetic of judging, for planning. `scripts/bench-judging` counts it on the real code."""

from dataclasses import dataclass
from math import prod

from node.exchange.layout import Layout
from node.proof import harm
from node.proof.band import draw_band
from node.proof.prober import DECOYS_PER_SAMPLE
from node.protocol.spec import Recipe


@dataclass(frozen=True)
class Flops:
    """Floating-point operations, by the precision that a GPU takes them in."""

    bf16: float
    fp32: float


def judging_flops(spec: Recipe, trained: Layout, forward: float) -> tuple[Flops, Flops]:
    """Those of one update, and those that a round takes once. `forward` is one token's pass.

    The backward pass reaches the band, which on average lies half-way down the model.
    """
    samples, length = spec.scoring.samples, spec.data.sequence_length
    shapes = dict(trained.shapes)
    band = [shapes[name] for name in draw_band(trained, DECOYS_PER_SAMPLE * samples, "")]
    # Each of a row's two halves gets a gradient for the band, which is whitened on both sides.
    row = 1.6 * forward * length + sum(4 * prod(s) * (length + sum(s[-2:])) for s in band)
    harm_pass = forward * length * min(samples, max(harm.LEAST_ROWS, harm.TOKENS // length))
    trial = forward * length * (2 * samples + spec.data.held_out)
    once = Flops((1 + DECOYS_PER_SAMPLE) * samples * row, harm_pass + trial)
    return Flops(samples * row, 2 * harm_pass), once
