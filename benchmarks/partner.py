"""Four processes call a strict local partner through the paced transport.

    python -m benchmarks.partner [--store URL] [--seconds N]

The partner answers 429 to anything beyond QUOTA calls in any one second, by its own clock.
"""

import argparse
import multiprocessing
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.synchronize import Barrier

import httpx

from asgi_ratelimit import Limiter
from asgi_ratelimit.httpx import RateLimitTransport

QUOTA = 50
# A little under the quota, because calls leave evenly but do not arrive evenly.
OUR_LIMIT = "47/second burst 1"
PROCESSES = 4
THREADS = 3


class StrictPartner(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.accepted: list[float] = []
        self.refused = 0
        self._last_second: deque[float] = deque()
        self._lock = threading.Lock()

    def admit(self) -> bool:
        with self._lock:
            now = time.monotonic()
            while self._last_second and self._last_second[0] <= now - 1:
                self._last_second.popleft()
            if len(self._last_second) >= QUOTA:
                self.refused += 1
                return False
            self._last_second.append(now)
            self.accepted.append(now)
            return True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: StrictPartner

    def do_GET(self) -> None:
        self.send_response(200 if self.server.admit() else 429)
        self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


def call_flat_out(url: str, store: str, seconds: float, ready: Barrier) -> None:
    limiter = Limiter({"limits": {"partner": OUR_LIMIT}}, store=store)
    with httpx.Client(transport=RateLimitTransport(limiter, "partner")) as client:
        ready.wait(60)
        deadline = time.monotonic() + seconds

        def keep_calling(_: int) -> None:
            while time.monotonic() < deadline:
                client.get(url)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(keep_calling, range(THREADS)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a file store in a temporary folder by default")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with StrictPartner() as partner, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=partner.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{partner.server_port}/"
        work = (
            url,
            options.store or f"file://{folder}",
            options.seconds,
            context.Barrier(PROCESSES),
        )
        callers = [context.Process(target=call_flat_out, args=work) for _ in range(PROCESSES)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        partner.shutdown()
    if any(caller.exitcode for caller in callers):
        return 1
    used = (len(partner.accepted) - 1) / (partner.accepted[-1] - partner.accepted[0]) / QUOTA
    print(
        f"{PROCESSES} processes at {OUR_LIMIT}, against {QUOTA} in any second: "
        f"{len(partner.accepted)} calls, {partner.refused} answered 429, "
        f"{used:.1%} of the quota used"
    )
    return 0 if not partner.refused and used >= 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
