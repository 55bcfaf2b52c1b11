"""Estimating a run before it starts, for `muster plan` and `muster bench`."""
