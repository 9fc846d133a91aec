"""What a large policy costs: time and memory to load, and the longest stall during a reload.

python -m benchmarks.large_policy toml 100000
"""

import argparse
import asyncio
import gc
import json
import resource
import tempfile
import time
from hashlib import sha256
from pathlib import Path

from asgi_ratelimit import Limiter


def write(path, count, rate):
    """Line by line, so that the text adds nothing to this process's memory."""
    head, line, tail = {
        ".toml": (
            'reload = true\nplans.p = "{}"\n',
            '[customers.c{}]\nplan = "p"\napi_keys = ["{}"]\n',
            "",
        ),
        ".yaml": (
            "reload: true\nplans:\n  p: {}\ncustomers:\n",
            "  c{}:\n    plan: p\n    api_keys: [{}]\n",
            "",
        ),
        ".json": (
            '{{"reload": true, "plans": {{"p": "{}"}}, "customers": {{',
            '"c{}": {{"plan": "p", "api_keys": ["{}"]}},\n',
            '"last": {}}}',
        ),
    }[path.suffix]
    with path.open("w") as file:
        file.write(head.format(rate))
        for n in range(count - (path.suffix == ".json")):
            file.write(line.format(n, sha256(b"%d" % n).hexdigest()[:16]))
        file.write(tail)


async def watch_reload(limiter):
    started, longest = time.monotonic(), 0.0
    while (await limiter.apeek("p", "a")).limit != 2 and time.monotonic() - started < 60:
        before = time.monotonic()
        await asyncio.sleep(0.001)
        longest = max(longest, time.monotonic() - before)
    seconds = time.monotonic() - started
    for _ in range(100):
        before = time.monotonic()
        await asyncio.sleep(0.005)
        longest = max(longest, time.monotonic() - before)
    before = time.monotonic()
    gc.collect()
    collection = time.monotonic() - before
    return {"reload_s": seconds, "longest_stall_s": longest, "next_collection_s": collection}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=["toml", "json", "yaml"])
    parser.add_argument("customers", type=int)
    parser.add_argument("--no-reload", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, edited = (Path(folder, f"{name}.{arguments.format}") for name in ("policy", "next"))
        write(path, arguments.customers, "1/day")
        write(edited, arguments.customers, "2/day")
        started = time.monotonic()
        limiter = Limiter.from_file(path)
        figures = {"file_mib": path.stat().st_size / 2**20, "load_s": time.monotonic() - started}
        if not arguments.no_reload:
            limiter.peek("p", "a")
            edited.replace(path)
            figures |= asyncio.run(watch_reload(limiter))
    figures["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
