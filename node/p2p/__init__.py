"""Calls between nodes, over hivemind's libp2p streams."""
