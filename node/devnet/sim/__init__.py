"""A seeded simulator: the real roles on virtual time, with faults."""
