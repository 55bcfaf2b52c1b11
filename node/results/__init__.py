"""Reading what a run has produced: auditing, totalling, exporting and measuring it."""
