"""Protocol 2's probe. Start with `prober.py`."""
