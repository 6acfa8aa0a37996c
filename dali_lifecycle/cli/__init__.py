"""The `dali-lifecycle` command."""
