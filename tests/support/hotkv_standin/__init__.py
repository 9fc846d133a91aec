"""A stand-in for HotKV, a commercial Redis-protocol server that has no public build.

It is modelled on the makers' product page and client libraries and has never been compared with
a real server. What those sources settle is fixed here, and described in `limiters`. What they
leave open is a field of `Readings`, so that a test can show that the answer does not matter.
It shares no code with the package under test.
"""

from .cluster import HotKVStandInCluster
from .readings import CONTRARY, LIKELY, Readings
from .server import HotKVStandIn

__all__ = ["CONTRARY", "LIKELY", "HotKVStandIn", "HotKVStandInCluster", "Readings"]
