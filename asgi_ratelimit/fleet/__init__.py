"""What processes share besides budgets: the broadcast, counters, pauses and bans."""
