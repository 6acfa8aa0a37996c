"""Runs the stages plan, read, decode and batch. `stream.py` has them in that order."""
