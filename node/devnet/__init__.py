"""The servers of a devnet: local stand-ins for the chain and the Hub."""
