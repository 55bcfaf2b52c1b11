"""Trying a run on one machine: the demo, `muster rehearse`, and the cheats that they stage."""
