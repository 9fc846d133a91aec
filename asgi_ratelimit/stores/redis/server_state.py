"""What is known of the process behind an address, from the INFO that opens each connection."""

from math import inf
from time import monotonic
from typing import Any

from redis.exceptions import NoPermissionError


class ServerState:
    def __init__(self) -> None:
        # The fields of INFO's server section. Empty if the server would not give them.
        self.info: dict[str, str] = {}
        # On our monotonic clock, and out by up to a second. Infinity if it is not known.
        self.started_at = inf
        # When the server last replied. Infinity until it first has.
        self.answered_at = inf
        # How many restarts have been noticed.
        self.restarts = 0
        # A proxy has no INFO. It may send a whole script to the shard that has its first key.
        self.is_proxy = False

    def update(self, reply: Any) -> None:
        """Take in a new connection's reply to INFO, which is None if INFO closed a connection."""
        lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else ()
        info = {name: value for name, _, value in (line.partition(":") for line in lines)}
        uptime, now = info.get("uptime_in_seconds", ""), monotonic()
        self.started_at = now - float(uptime) if uptime.isdecimal() else inf
        is_same_process = "run_id" in info and info["run_id"] == self.info.get("run_id")
        # An older process is a replica that has taken over the address, and has the data.
        if not is_same_process and self.answered_at - 1 <= self.started_at < inf:
            self.restarts += 1
        self.info, self.answered_at = info, now
        self.is_proxy = not isinstance(reply, bytes | NoPermissionError)
