"""The measurements, by subject. Each section takes an `Effort` and returns tables."""
