"""The limits that the app enforces and the ledger holds it to."""

LIMIT = 20
# So long that nothing refills during a scenario, and a single extra admission shows.
PERIOD = 86_400
ALGORITHMS = ("gcra", "sliding_window")

PLANS = {
    **{name: {"rate": f"{LIMIT}/day", "algorithm": name} for name in ALGORITHMS},
    # For the checks that have to see a budget refill.
    **{f"quick_{name}": {"rate": "1/second", "algorithm": name} for name in ALGORITHMS},
    # A full store may drop its least-spent budget. This keeps every caller's from being that one.
    "flood": "1000/6 days burst 1000",
}
