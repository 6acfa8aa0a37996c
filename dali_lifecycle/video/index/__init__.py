"""From rows to facts about each video."""
