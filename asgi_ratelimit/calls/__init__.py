"""Direct calls: what a program asks of a `Limiter` with a name and a key, outside any route."""
