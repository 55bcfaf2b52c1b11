"""Talking to other nodes: calls, answers, fetching by digest, heartbeats and announcing."""
