"""The benchmark of ptfuzz beside AFL++. `scripts/bench` is its entry point."""
