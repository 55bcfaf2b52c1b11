"""The band: the matrices that a round's test of work looks at."""

from math import prod

from node.exchange.layout import Layout, layer_of
from node.protocol.draws import draw

LEAST_PARAMETERS = 1 << 22
"""A small model, or a set of adapters, is cheap enough to look at in full."""
MOST_KEPT_VALUES = 3 << 31
"""The gradients of both halves of every decoy are kept on the device: at a byte each, 6.4 GB."""


def draw_band(layout: Layout, decoys: int, seed: str) -> list[str]:
    """About one layer's matrices, from a layer that nobody knew when they committed.

    Embeddings and the head are left out, as an update of those needs no pass through the layers.
    """
    sizes = {name: prod(shape) for name, shape in layout.shapes if len(shape) >= 2}
    layered = {name: layer for name in sizes if (layer := layer_of(name)) is not None}
    layers = sorted(set(layered.values())) or [0]
    first = layers[draw(len(layers), "band", seed)]

    def place(name: str) -> tuple[bool, int, int]:
        """From the first layer upwards and round again, in a drawn order within each layer."""
        layer = layered.get(name, 0)
        return layer < first, layer, draw(2**64, "band", seed, name)

    order = sorted(layered or sizes, key=place)
    one_layer = sum(sizes[name] for name in order) // len(layers)
    room = min(max(one_layer, LEAST_PARAMETERS), MOST_KEPT_VALUES // (2 * decoys))
    band, used = order[:1], sum(sizes[name] for name in order[:1])
    for name in order[1:]:
        if (used := used + sizes[name]) > room:
            break
        band.append(name)
    return band
