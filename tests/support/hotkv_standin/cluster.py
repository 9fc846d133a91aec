"""Several stand-ins that divide the hash slots among them.

Known: GCRA state lives on the node that owns its key, a named limiter lives wholly on the node
that owns its name, and RATELIMIT.LIST covers one node. Redirects are taken to be Redis's.
"""

import binascii
import contextlib
import itertools

from . import resp
from .resp import CommandError
from .server import HOST, HotKVStandIn

SLOTS = 16384
_KEYLESS = {"COMMAND", "CLIENT", "CONFIG", "ECHO", "FLUSHALL", "FLUSHDB", "KEYS", "SCAN", "SCRIPT"}


def _keys(command):
    verb = command[0].upper()
    if verb in _KEYLESS:
        return []
    if verb in ("EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO"):
        resp.expect_arguments(command, 2)
        return command[3 : 3 + resp.integer(command[2])]
    if verb in ("GCRA.RESET", "DEL", "UNLINK", "EXISTS", "MGET"):
        return command[1:]
    return command[1:2]


class HotKVStandInCluster:
    """`n` stand-ins, each built with `options`. One plain `redis` may stand behind them all."""

    def __init__(self, n=3, **options):
        self.nodes = [HotKVStandIn(**options) for _ in range(n)]
        self._owners = [self.nodes[slot * n // SLOTS] for slot in range(SLOTS)]
        # One lock for all, so that a slot and its state change hands in a single step.
        self._lock = self.nodes[0].lock
        for node in self.nodes:
            node.cluster, node.lock = self, self._lock

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    @property
    def url(self):
        return "hotkv+cluster://" + ",".join(node.address for node in self.nodes)

    @property
    def commands(self):
        """A copy of every node's log, one node after another."""
        return [command for node in self.nodes for command in node.commands]

    @property
    def relied_on_unknown(self):
        return [command for node in self.nodes for command in node.relied_on_unknown]

    def forget_limiters(self):
        for node in self.nodes:
            node.forget_limiters()

    @staticmethod
    def slot_for(key):
        data = resp.to_bytes(key) if isinstance(key, str) else key
        tag, closed, _ = data.partition(b"{")[2].partition(b"}")
        return binascii.crc_hqx(tag if tag and closed else data, 0) % SLOTS

    def node_for(self, key):
        return self._owners[self.slot_for(key)]

    def move_slots(self, slots, target_node):
        """Hand over `slots` at once. That HotKV moves limiters with their slot is a guess."""
        slots = set(slots)
        with self._lock:
            for node in self.nodes:
                for source, target in zip(_tables(node), _tables(target_node), strict=True):
                    for key in [key for key in source if self.slot_for(key) in slots]:
                        target[key] = source.pop(key)
            for slot in slots:
                self._owners[slot] = target_node

    def require_owner(self, node, command):
        slots = {self.slot_for(key) for key in _keys(command)}
        if len(slots) > 1:
            raise CommandError("CROSSSLOT Keys in request don't hash to the same slot")
        for slot in slots:
            if self._owners[slot] is not node:
                raise CommandError(f"MOVED {slot} {self._owners[slot].address}")

    def describe(self, command):
        """Answer CLUSTER SLOTS, the one subcommand that the makers' client relies on."""
        if [word.upper() for word in command[1:]] != ["SLOTS"]:
            raise CommandError("ERR unknown CLUSTER subcommand")
        ranges = []
        with self._lock:
            for node, run in itertools.groupby(range(SLOTS), self._owners.__getitem__):
                slots = list(run)
                ranges.append([slots[0], slots[-1], [HOST, node.port, f"{node.port:040x}"]])
        return ranges


def _tables(node):
    keyspace = node.databases[0]
    return node.limiters.named, node.limiters.idle_at, keyspace.values, keyspace.expiries
