"""Training, and getting the update to the validators. Start with `round.py`."""
