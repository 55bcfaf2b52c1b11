"""Talking to other nodes: the libp2p transport, and the calls that go over it."""
