"""From rows to facts about each video."""

from .info import can_stand_in

__all__ = ["can_stand_in"]
