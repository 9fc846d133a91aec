"""HotKV: its own rate-limit commands where they will do, and the Redis script where not."""
