"""`postgresql://`: budgets for the fleet.

Theory of operation. In each process, one thread has one connection. Callers on any thread or event
loop queue their steps for it, and it runs all that are queued as one transaction of two round
trips:

    1. BEGIN, lock the rows, read them and the server's clock.
       Decide the steps in the order of their arrival, each seeing what those before it wrote.
    2. Write the rows that changed, COMMIT. Only then is any caller answered.

What follows from that:

- No deadlocks. Every transaction takes all its locks in one statement, in the order of the keys.
  A row that does not exist is locked by inserting it empty. No empty row is ever committed.
- A row that everyone wants has one waiter for each process, however many requests wait.
- An app that blocks its event loop holds no lock meanwhile, and a cancelled request interrupts no
  transaction.
- Nothing outlasts a transaction, neither a setting nor a prepared statement nor a lock, so a
  pooler may give each one to another server connection.

A wait for a lock looks like a dead server, so the server is told to give up on a statement after
half of `store_timeout`. The transaction is then tried again, unless one holder has kept its locks
for the whole time-out. The server also ends the session of a worker that stops between the trips.
"""
