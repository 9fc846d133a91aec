"""Following the policy file."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..policy.model import Policy
from ..runtime.log import logger

if TYPE_CHECKING:
    from ..policy.loading import PolicySource

POLL_SECONDS = 0.25


class PolicyWatcher:
    """Opens the file by its name each time, so a replaced file or a swapped link is followed."""

    def __init__(self, source: "PolicySource", content: bytes) -> None:
        self._source = source
        self._handled: bytes | str = content
        self._seen: bytes | str = content
        self._stamp: tuple[int, ...] | None = None

    def poll(
        self, current: Policy, objections: Callable[[Policy], list[str]], *, at_once: bool = False
    ) -> Policy:
        """The policy to use from now on. A change counts once two polls agree, since a file that
        is still being written may be valid so far."""
        stamp = self._source.stamp()
        if stamp is not None and stamp == self._stamp and self._seen == self._handled:
            return current
        self._stamp = stamp
        before, self._seen = self._seen, self._read()
        if self._seen == self._handled or not (at_once or self._seen == before):
            return current
        self._handled = content = self._seen
        try:
            if isinstance(content, str):
                raise ConfigError(content)
            policy = self._source.load(content)
            if problems := objections(policy):
                raise ConfigError(*problems)
        except ConfigError as error:
            logger.error("the policy was not reloaded, and the old one stays in force: %s", error)
            return current
        if policy.store != current.store:
            logger.warning(
                "%s: store, prefix, store_timeout, on_store_error, fallback_share and max_keys "
                "change only at a restart",
                policy.source,
            )
        logger.info("reloaded %s", policy.source)
        return replace(policy, store=current.store)

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return self._source.read()
        except ConfigError as error:
            return str(error)
