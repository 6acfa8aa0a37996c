"""DALI's video reader, as an adapter over the video engine. `fn` and `ops` are its public names."""
