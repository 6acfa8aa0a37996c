"""Which loaders are live, one stretch of being live, and who may call."""
