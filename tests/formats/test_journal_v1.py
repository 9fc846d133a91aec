"""A host's fallback as the first version to have a journal stored it, after a worker has died.

journal_v1/file.json is frozen data: the fallback's LMDB, with keys in hex. Values are in hex too,
except those of notes. There SERVER stands for the store's URL, and `met_at` has been set to the
host's boot. At the fake clock's start, Redis had admitted 10 for ann under each plan of POLICY. It
then failed, and the fallback admitted 5.
"""

import json
import tempfile
from pathlib import Path

import lmdb
import pytest

from asgi_ratelimit.policy.model import Overrides
from asgi_ratelimit.runtime.places import App
from tests.support.stores import only_on
from tests.support.waiting import eventually

SAMPLE = Path(__file__).with_name("journal_v1") / "file.json"
NOTE_KEYS_START = "ff" * 19
POLICY = {"plans": {"rate": "100/day", "quota": "100/month"}, "default_plan": "rate"}


@pytest.fixture
def worker(store, tmp_path, monkeypatch):
    """A server's worker, whose fallback is in a folder under `tmp_path`."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    app = App(__file__)  # under a test runner and a fake clock, the fallback would be memory
    with monkeypatch.context() as patch:
        patch.setattr("asgi_ratelimit.limiter.Overrides", lambda *x: Overrides(*x[:-1], app))
        return store.limiter(POLICY)


def put_sample(tmp_path, url):
    [data] = tmp_path.rglob("data.mdb")
    with lmdb.open(str(data.parent)) as database, database.begin(write=True) as transaction:
        for key, value in json.loads(SAMPLE.read_text("utf-8")).items():
            is_note = key.startswith(NOTE_KEYS_START)
            stored = value.replace("SERVER", url).encode() if is_note else bytes.fromhex(value)
            transaction.put(bytes.fromhex(key), stored)


@only_on(["redis"])
def test_a_restarted_server_is_sent_what_it_had_and_what_it_missed(store, worker, clock, tmp_path):
    worker.peek("rate", "bob")  # creates the folder
    worker.close()
    put_sample(tmp_path, store.url)
    clock.advance(1)
    worker.peek("rate", "bob")

    other_host = store.limiter(POLICY)
    eventually(lambda: [other_host.peek(x, "ann").remaining for x in POLICY["plans"]] == [85, 85])
