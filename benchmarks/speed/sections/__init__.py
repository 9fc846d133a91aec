"""One module a kind of measurement. Each section takes an `Effort` and returns tables."""
