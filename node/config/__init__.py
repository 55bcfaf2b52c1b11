"""The two files that people write: a node's config, and a run spec."""
