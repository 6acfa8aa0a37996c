"""Where the facts about videos are kept: the cache and the index file."""
