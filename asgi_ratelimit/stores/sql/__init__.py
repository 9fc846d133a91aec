"""The durable stores: SQLite and PostgreSQL.

Each step is one transaction: lock the rows, read them, decide in Python, write, commit. The
database runs no algorithm, so the two stores differ only in how they run a transaction.

    store            the stored format, its expiry, and the contract's operations as transactions
    sqlite           one lock for the whole file, which an event loop polls for
    postgres         row locks, taken in the order of the keys, for all the steps in flight at once
    postgres_client  its SQL, its connection, and trying a transaction again
"""
