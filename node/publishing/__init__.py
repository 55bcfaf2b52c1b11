"""Pushing a run's records and checkpoints to the Hub, and reading them back."""
