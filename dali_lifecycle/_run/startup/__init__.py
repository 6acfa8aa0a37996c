"""This folder goes on `PYTHONPATH`, so it must hold nothing but `sitecustomize`."""
