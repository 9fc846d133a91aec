"""One module a limiter. Each has `build(setup)`, and is imported only by its own process."""
