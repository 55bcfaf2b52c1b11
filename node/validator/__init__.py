"""Receiving and judging updates, voting, and setting chain weights. Start with `round.py`."""
