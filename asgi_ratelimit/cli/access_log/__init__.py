"""Reading an access log into requests, in order of time."""
