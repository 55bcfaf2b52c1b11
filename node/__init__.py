"""muster: decentralized language-model training on Bittensor. The interface is the command line."""
