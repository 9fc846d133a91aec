"""Finding who is calling: the view of a request, its client's address, and its API key."""
