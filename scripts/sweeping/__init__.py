"""The code of `scripts/sweep`."""
