"""Keeping to the run: reading decisions, applying them, and catching up after an absence."""
