"""Redis and Valkey: one server, a cluster, or a master found through Sentinel."""
