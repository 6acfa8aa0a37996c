"""Runs the stages in order: plan, read, decode and batch."""
