"""Failover: limits keep working while the store is away, and the store learns what it missed.

layer      a budget's states, and what goes to the store and what to the standby; start here
offline    the arithmetic inside the standby's transactions
journal    what was done without the store
quotas     the standby's copy of each quota, and how a journal entry goes into its books
shares     how many hosts there are, and this host's part of each budget
"""
