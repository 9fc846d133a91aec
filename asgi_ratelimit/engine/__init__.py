"""Tying a policy to its store: charging, waiting, counting and reloading, apart from HTTP."""
