"""Replaying logged requests, and summing up what became of them in bounded memory."""
