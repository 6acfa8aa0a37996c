"""Plain data and pure functions: the cursor, saved state, seeds, shards, the Source protocol."""
