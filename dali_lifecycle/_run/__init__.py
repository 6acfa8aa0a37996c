"""Putting our readers and iterators behind DALI's own names, for scripts with no edit."""
