"""The miner, the validator, and what both do to follow a run."""
