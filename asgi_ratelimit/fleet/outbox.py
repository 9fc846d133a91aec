"""Doing without a feature for which the store lacks a command or a right."""

import logging
from time import monotonic
from typing import Final

from ..runtime.log import Log
from ..stores.contract import StoreError, Unsupported

# How long such a store is left alone. It may be given the right meanwhile.
_RETRY_SECONDS: Final = 30.0


class OptionalFeature:
    def __init__(self, warning: str, log: Log) -> None:
        """`warning` is logged once, with the store's answer in place of its `%s`."""
        self._warning = warning
        self._log = log
        self._retry_at = 0.0
        # From the store's refusal of the feature until `note_success`.
        self.was_refused = False

    def may_try(self) -> bool:
        return monotonic() >= self._retry_at

    def note_success(self) -> None:
        self.was_refused = False

    def note_failure(self, error: StoreError) -> None:
        """An outage is passed over, since the store logs that itself."""
        if isinstance(error, Unsupported):
            self.was_refused, self._retry_at = True, monotonic() + _RETRY_SECONDS
            self._log.once(self._warning, logging.WARNING, self._warning, error)
