"""Records hold only integers, which every machine reads alike. These are their units."""

MICRO = 10**6
"""Losses, statistics and evidence are in millionths."""
NORM_UNIT = 2**24
"""An update of length 1 has this norm in a record."""
FACTOR_UNIT = 2**40
"""The factor of an update that is the whole aggregate."""
BLOCK_SECONDS = 12
"""On the real chain. The protocol counts in blocks, and only advice to people uses this."""
