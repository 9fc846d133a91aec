"""What a limiter adds to a request, ours beside its peers. Run it with `scripts/bench`."""
