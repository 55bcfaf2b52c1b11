"""A local chain and Hub, the demo, and adversaries to rehearse with."""
