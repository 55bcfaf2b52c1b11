"""Measuring updates, and turning a round's measurements into its record. Start with `judge.py`."""
