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
        # How many runs of the server have been met, the first included.
        self.runs = 0
        # A proxy has no INFO. It may send a whole script to the shard that has its first key.
        self.is_proxy = False

    @property
    def run_id(self) -> str:
        return self.info.get("run_id", "")

    @property
    def is_sentinel(self) -> bool:
        return "sentinel" in (self.info.get("redis_mode"), self.info.get("server_mode"))

    def note_recovery(self) -> None:
        """A server that does not name its runs may have restarted in any outage."""
        if not self.run_id:
            self.runs += 1

    def update(self, reply: Any) -> None:
        """Take in a new connection's reply to INFO, which is None if INFO closed a connection."""
        lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else ()
        info = {name: value for name, _, value in (line.partition(":") for line in lines)}
        uptime, now = info.get("uptime_in_seconds", ""), monotonic()
        self.started_at = now - float(uptime) if uptime.isdecimal() else inf
        if info.get("run_id", "") != self.run_id or not self.runs:
            self.runs += 1
        self.info = info
        self.is_proxy = not isinstance(reply, bytes | NoPermissionError)
