"""How the miners compute a decided aggregate among themselves. Start with `all_reduce.py`."""
