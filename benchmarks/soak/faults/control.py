"""A set-up that has to fail, to show that the ledger can."""

from ..trial import Trial


def unshared(trial: Trial) -> None:
    trial.serve("memory://")
    trial.spend_before()
    trial.spend_during()
    trial.evidence = "each worker counts in its own memory"
    trial.recover()
