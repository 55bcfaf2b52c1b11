"""Checks, without a daemon, that a node will work."""
