"""From clips to an epoch's order, and to the work of the decoders."""
