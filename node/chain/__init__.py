"""Subtensor and hotkeys, through the bittensor SDK."""
