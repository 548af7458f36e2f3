"""The search benchmark: how much of a program each fuzzer covers, and how soon."""
