"""Runs a miner or a validator as a process, on the real chain, Hub, network and disk."""
