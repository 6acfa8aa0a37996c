"""Pictures of clips and of memory. They need matplotlib."""
