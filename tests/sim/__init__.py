"""A seeded simulator: real miners and validators on virtual time, with faults."""
