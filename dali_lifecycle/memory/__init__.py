"""Measuring, explaining and returning GPU memory."""
