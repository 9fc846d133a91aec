"""A limiter's state in one process: its policy, its store, and what it holds and counts there."""
