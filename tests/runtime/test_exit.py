"""What a process has yet to send is sent when it exits."""

import subprocess
import sys

from asgi_ratelimit import Limiter

QUOTA = [{"quota": "100/month", "unit": "tokens"}]
SCRIPT = f"""
import atexit, sys, threading
from asgi_ratelimit import Limiter
from asgi_ratelimit.runtime.threads import ticked_by_hand

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

(by_hand := ticked_by_hand()).__enter__()
limiter = Limiter({QUOTA}, store=sys.argv[1], clock=lambda: 1e9)
hold = limiter.hold("default", "ann", tokens=0)
hold.__enter__().add_cost(tokens=7)
atexit.register(setattr, threading.Thread, "start", refuse)
"""


def test_even_if_no_thread_can_start_as_on_python_3_12_1(tmp_path):
    url = f"sqlite:///{tmp_path}/limits.db"
    ran = subprocess.run([sys.executable, "-c", SCRIPT, url], capture_output=True, check=True)
    limiter = Limiter(QUOTA, store=url, clock=lambda: 1e9)
    assert ran.stderr == b""
    assert (limiter.usage("ann")[0].used, limiter.stats("default")[0].allowed) == (7, 1)
