"""Starts the example on four workers and shows its limits holding. `--serve` keeps it up."""

import argparse
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from asgi_ratelimit import ConfigError, Limiter

WORKERS = 4
FREE_PLAN = 100
REQUESTS = 300


@contextmanager
def server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "uvicorn", "examples.fastapi_app.main:app", "--no-access-log"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        environment = os.environ | {
            "NOTES_DATABASE": str(Path(folder, "accounts.sqlite3")),
            # A store that outlives the server would remember the last run.
            "RATELIMIT_PREFIX": f"demo-{secrets.token_hex(4)}",
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, "--port", str(port), "--workers", str(WORKERS)],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 60
            while (said := log.read_text()).count("startup complete") < WORKERS:
                if process.poll() is not None or "Traceback" in said or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{said}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            process.wait()
            for line in log.read_text().splitlines():
                if not line.startswith("INFO:"):
                    print(f"server: {line}")


def show(title: str, response: httpx.Response) -> None:
    print(f"\n{title}\n  {response.status_code} {response.reason_phrase}")
    for name, value in response.headers.items():
        if name.startswith(("x-ratelimit", "retry-after")):
            print(f"  {name}: {value}")
    if response.status_code == 429:
        print(f"  {response.text}")


def tour(url: str) -> bool:
    # A new connection each time, so that the requests spread over the workers.
    with httpx.Client(base_url=url, headers={"Connection": "close"}, trust_env=False) as client:
        free, pro = {"X-API-Key": "demo-free"}, {"X-API-Key": "demo-pro"}
        show("An anonymous caller has 30 a minute:", client.get("/notes/1"))
        show("An export costs a pro customer 20:", client.post("/export", headers=pro))

        with ThreadPoolExecutor(16) as pool:
            burst = list(pool.map(lambda _: client.get("/notes/1", headers=free), range(REQUESTS)))
        show(
            f"A free customer, after {REQUESTS} quick requests:",
            client.get("/notes/1", headers=free),
        )
        show("The health check is exempt:", client.get("/health", headers=free))

    statuses = Counter(response.status_code for response in burst)
    workers = {response.json()["worker"] for response in burst if response.status_code == 200}
    held = statuses == {200: FREE_PLAN, 429: REQUESTS - FREE_PLAN}
    print(
        f"\nThe limit of {FREE_PLAN} a minute {'held' if held else 'DID NOT HOLD'}: "
        f"{statuses[200]} passed, on {len(workers)} of {WORKERS} workers, "
        f"and {statuses[429]} got 429."
    )
    return held


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--serve", action="store_true", help="keep the server up afterwards")
    parser.add_argument("--port", type=int, help="a free one by default")
    options = parser.parse_args()
    try:
        Limiter.from_file(Path(__file__).with_name("ratelimit.toml"))
    except ConfigError as error:  # or each worker would print a traceback
        sys.exit(str(error))
    port = options.port or free_port()
    url = f"http://127.0.0.1:{port}"
    print(f"Starting the example on {WORKERS} workers...")
    with server(port) as process:
        held = tour(url)
        if options.serve:
            print(f"\nServing {url}/docs until Ctrl-C. Try:")
            print(f"  curl -i -H 'X-API-Key: demo-pro' {url}/notes/1", flush=True)
            with suppress(KeyboardInterrupt):
                process.wait()
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
