"""The model and a miner's local training."""
