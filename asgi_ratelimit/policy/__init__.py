"""From a file or mapping to a checked `Policy`. All of this work is done once, at load."""
