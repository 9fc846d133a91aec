"""Faults on real multi-worker servers, judged by a ledger that the client keeps."""
