"""Jobs that run without a daemon."""
