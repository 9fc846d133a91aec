"""Which route a request is for, before the app runs, and what its rule and marks come to."""
