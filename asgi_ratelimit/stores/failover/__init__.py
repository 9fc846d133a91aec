"""Failover: limits keep working while the store is away, and the store learns what it missed.

    layer      sends each step to the store or to the standby, and the journal to the store
    standby    the embedded store on this host, and its transactions
    offline    the arithmetic inside those transactions
    journal    what was done without the store
    shares     how many hosts there are, and this host's part of each budget

Theory of operation. The standby is an embedded store on this host. It holds each budget as the
store last reported it, and a journal of what was done to that budget since, without the store.
Seen from one host, a budget is in one of these states:

    LEVEL      The store has everything. It decides, and the standby follows its answers.
    OFFLINE    The store fails. The standby decides, within this host's share of what was
               left, and writes each change to the journal in the same transaction.
    BEHIND     The store answers, but the journal has an entry for the budget, or the store has
               restarted since the standby heard of it. The store does not decide for it yet.

    LEVEL or BEHIND -> OFFLINE   A step fails. That opens the store's circuit breaker.
    OFFLINE -> BEHIND            A real step succeeds in the background and closes the breaker.
    LEVEL -> BEHIND              A new connection finds that the server has restarted.
    BEHIND -> LEVEL              The store acknowledges what it missed. That is sent in the
                                 background, or sooner by a step that needs the budget.

Throughout:

1. A change is in the store or in the journal. It leaves the journal only once it is in the store.
2. A journal entry has an id, and the store applies each id once. So any worker may send an entry,
   and may send it again after a time-out or another worker's death.
3. What hosts spent offline is added up. What they remember from before a restart is the same
   spending seen several times, so of that the store takes only the highest.
4. A host gets a new share only from a new answer of the store, however many outages there are.
   With a share below 1, it stays offline for a second after the store's return, so that the other
   hosts' journals are in that answer.
5. A quota's journal entry is dated, and lapses with its period. Only the store takes grants and
   hands out alerts; the standby copies both, to restore them after a restart.

docs/outages.md derives the bound from these.
"""
