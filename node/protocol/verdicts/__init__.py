"""From findings to statuses, weights and pay. Start with `rulings.py`."""
