"""The code that builds, runs and destroys DALI pipelines."""
