"""Making a run, steering it, and letting others join it."""
