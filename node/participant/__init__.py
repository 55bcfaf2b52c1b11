"""A miner or a validator as a whole: its parts put together, and its loop over rounds."""
