"""Reads what earlier releases stored, as today's types. No other package knows their formats."""
