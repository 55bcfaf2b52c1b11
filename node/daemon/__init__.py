"""A miner or a validator as a process: its start, its parts, and its loop over rounds."""
