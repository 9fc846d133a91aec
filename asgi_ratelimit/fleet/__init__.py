"""What processes share besides budgets: events, counters, pauses and bans. See `fleet.py`."""
