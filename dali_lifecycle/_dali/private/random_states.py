"""The name by which the video engine imports `explicit_random_states`."""

from .seeds import explicit_random_states

__all__ = ["explicit_random_states"]
