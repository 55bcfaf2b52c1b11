"""Puts real adapters under a role, and runs it as a process."""
