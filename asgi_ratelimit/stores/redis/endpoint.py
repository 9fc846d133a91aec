"""Where one server is and how to log in to it, and what goes wrong on the way, in words."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import hiredis
import redis

from ..contract import StoreError

Command = tuple[str | int, ...]
# A host and port, or the path of a Unix socket and 0.
Address = tuple[str, int]

pack: Callable[[Any], bytes] = hiredis.pack_command

WRONG_PASSWORD = "authentication failed: wrong or missing password or user name in the URL"


class Endpoint(NamedTuple):
    address: Address
    # Named as redis-py names them.
    options: Mapping[str, Any]
    tls: bool
    timeout: float

    def tls_options(self) -> dict[str, Any]:
        """With the defaults spelt out, since redis-py before 6 does not check the host's name."""
        options = {key: value for key, value in self.options.items() if key.startswith("ssl_")}
        verifies = options.setdefault("ssl_cert_reqs", "required") != "none"
        options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
        return options


def failure(error: BaseException, sent: bool) -> StoreError:
    if isinstance(error, redis.AuthenticationError):
        # Refused before any command ran. The server's own text is left out, in case it quotes us.
        return StoreError(WRONG_PASSWORD)
    if isinstance(error, TimeoutError | redis.TimeoutError):
        cause = "no answer within store_timeout"
    elif isinstance(error, redis.InvalidResponse | hiredis.ProtocolError):
        cause = "it does not speak the Redis protocol; check the URL's port and scheme"
    elif sent:
        cause = str(error).rstrip(".")
    else:
        cause = f"cannot connect ({str(error).rstrip('.')}); check the URL and that it is running"
    return StoreError(cause, maybe_applied=sent)
