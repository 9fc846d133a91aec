"""Limits, callers, decisions and the algorithms. Pure: no I/O and no clock.

Every time and duration in this package, and in those built on it, is a whole number of
microseconds. Float seconds appear only in the public API.
"""
