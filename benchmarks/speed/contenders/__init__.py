"""The limiters that are timed. A builder takes a `Setup`, and returns a `Contender`."""
