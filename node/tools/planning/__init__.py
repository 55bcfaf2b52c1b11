"""What `muster plan` says about a whole run. Start with `whole_run.py`."""
