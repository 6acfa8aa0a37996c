"""From planned runs to their packets in memory."""
