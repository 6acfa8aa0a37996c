"""Its contents have moved to `pixels` and `plans`."""

from .pixels import OutputOptions as OutputOptions
