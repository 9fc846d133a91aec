"""Reaching the store that a policy names, and never a fallback in its place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..admission.engine import Engine
from ..core.algorithms import GCRA
from ..core.limit import Limit
from ..core.step import CHARGE, Charge
from ..core.units import SECOND
from ..identity.hooks import Hooks
from ..policy.model import Policy, has_quota
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from ..stores.opening import place_of, quota_problem
from .output import Failure

# An operator is often further from the store than the servers are, and can wait.
_SHORTEST_TIMEOUT = 2 * SECOND
_NEVER_USED = {
    "sqlite": "{url.path} does not exist; check the path, and run this on the server's host (and "
    "in its working directory, if the path is relative)",
    "default": "no app has used {source} with the default store and the prefix {prefix!r}; run "
    "this on the server's host, as its user and with its TMPDIR (if the app passes store= or "
    "prefix= in code, give --store or --prefix)",
    "file": "no server has used {url.shown} with the prefix {prefix!r} since this host started; "
    "check the folder and the prefix, and run this on the server's host",
}


@contextmanager
def live_engine(policy: Policy, app: Engine | None = None) -> Iterator[Engine]:
    """An engine on the store that the app's workers use, with the hooks and the clock of `app` if
    that is given. A StoreError becomes a Failure."""
    settings, url = policy.store, policy.store.url
    if url.kind in ("default", "memory") and place_of(settings) is None:
        raise Failure(
            f"{policy.source} uses {url.shown}, which belongs to one process, so this command "
            "cannot reach it; name a store, as in store = 'sqlite:///limits.db', and restart the "
            "server (if the app passes store= in code, give that URL as --store)"
        )
    settings = replace(settings, timeout=max(settings.timeout, _SHORTEST_TIMEOUT))
    with _reporting_faults(policy):
        if _is_unused(policy):
            advice = _NEVER_USED[url.kind]
            raise Failure(advice.format(url=url, source=policy.source, prefix=settings.prefix))
        with _engine(replace(policy, store=settings, enabled=True), app) as engine:
            _describe(engine)  # a failed step would not say why it failed
            yield engine


def try_store(policy: Policy) -> Mapping[str, str]:
    """What the store says that it is and supports, within the policy's own time-out."""
    with _reporting_faults(policy):
        if not _is_unused(policy):
            with _engine(policy) as engine:
                found = _describe(engine)
                if found.get("standby") == "yes":
                    raise StoreError("it is a replica, which takes no writes; name its master")
                _try_a_charge(engine)
                problem = quota_problem(engine.start().backend)
                if problem and has_quota(policy):
                    raise Failure(problem)
                return found
        place, url = place_of(policy.store), policy.store.url
        if place and url.kind == "default":
            url = replace(url, kind="file", path=str(place.root))
        path = Path(url.path)
        nearest = next(each for each in (path, *path.parents) if each.exists())
        with TemporaryDirectory(dir=nearest) as trial:
            settings = replace(policy.store, url=replace(url, path=str(Path(trial, "store"))))
            with _engine(replace(policy, store=settings)) as engine:
                return _describe(engine)


def _is_unused(policy: Policy) -> bool:
    """Opening it would create it as this user, which could lock the server's user out."""
    if policy.store.url.kind == "sqlite":
        return not Path(policy.store.url.path).exists()
    place = place_of(policy.store) if policy.store.url.kind in ("default", "file") else None
    return place is not None and not place.path.exists()


@contextmanager
def _engine(policy: Policy, app: Engine | None = None) -> Iterator[Engine]:
    policy = replace(policy, store=replace(policy.store, on_error="deny"))
    hooks, clock = (app.hooks, app.clock) if app else (Hooks(), Clock())
    engine = Engine(policy, None, hooks, clock)
    try:
        yield engine
    finally:
        run_blocking(engine.close(BLOCKING))


def _describe(engine: Engine) -> Mapping[str, str]:
    return run_blocking(engine.start().backend.describe(BLOCKING))


def _try_a_charge(engine: Engine) -> None:
    """A server may answer and still refuse writes. This budget is nobody's, and soon expires."""
    charge = Charge(Limit("connection test", 1, SECOND, 1, GCRA), "nobody")
    if run_blocking(engine.start().store.step(BLOCKING, CHARGE, [charge])).degraded:
        raise StoreError(
            "it answers, but would not take a charge; check that it is not a replica, out of "
            "memory or read-only for this user"
        )


@contextmanager
def _reporting_faults(policy: Policy) -> Iterator[None]:
    try:
        yield
    except (StoreError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Failure(f"cannot use {policy.store.url.shown}: {cause}") from None
