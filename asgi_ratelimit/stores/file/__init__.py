"""Budgets in an LMDB that processes share. POSIX only, so imported only when it is used."""
