"""Several hosts around one real server, which can restart with all, some or none of its data."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

from asgi_ratelimit import Limiter
from asgi_ratelimit.admission.session import Session
from asgi_ratelimit.policy.model import Overrides
from asgi_ratelimit.runtime.places import App
from tests.support.databases import TABLE, Database
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer


class SavingRedis(RedisServer):
    """It starts from its last snapshot."""

    def __init__(self):
        super().__init__("--dbfilename", "snapshot.rdb")

    def save(self):
        self.call("SAVE")

    def empty(self):
        self.call("FLUSHALL")
        self.save()

    def go_back(self):
        self.stop()
        self.start()


class BackedUpPostgres:
    """A schema of its own, into which a backup is restored while the server runs."""

    def __init__(self, server):
        self._database = Database.postgres(server)
        self.url, self.address, self.port = self._database.url, server.address, server.port
        with self._database:
            self._database.limiter().check("p", "creates the table")
        self._database.execute(f"CREATE TABLE backup (LIKE {TABLE})")

    def save(self):
        self._database.execute(f"DELETE FROM backup; INSERT INTO backup TABLE {TABLE}")

    def empty(self):
        self._database.execute("DELETE FROM backup")

    def go_back(self):
        self._database.execute(f"TRUNCATE {TABLE}; INSERT INTO {TABLE} TABLE backup")


class Host:
    """One worker at a time, and the fallback's folder, which outlives each."""

    def __init__(self, link, build):
        self.link, self._build = link, build
        self.start()

    def start(self):
        app = App(__file__)  # under a test runner, the fallback would be memory
        with mock.patch("asgi_ratelimit.limiter.Overrides", lambda *x: Overrides(*x[:-1], app)):
            self.limiter = self._build()

    def kill(self):
        """End the worker with no last word to the store, and start the next."""
        with mock.patch.object(Session, "send_last", mock.AsyncMock()):
            self.limiter.close()
        self.start()


class Fleet(contextlib.ExitStack):
    def __init__(self, server, policy, **options):
        super().__init__()
        self.server, self.hosts = server, []
        self.policy = {"prefix": secrets.token_hex(6), "store_timeout": "5s", **policy}
        self._options = options
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="hosts-"))
        self.folder = Path(folder)
        self.enter_context(mock.patch.dict(os.environ, TMPDIR=folder))
        self.enter_context(mock.patch.object(tempfile, "tempdir", folder))

    def link(self):
        """A way to the server, and its URL. Each URL has a fallback's folder of its own."""
        link = self.enter_context(Proxy(self.server))
        return link, self.server.url.replace(self.server.address, link.address)

    def host(self, **settings):
        link, url = self.link()
        host = Host(link, lambda: Limiter(self.policy | settings, store=url, **self._options))
        self.callback(lambda: host.limiter.close())
        self.hosts.append(host)
        return host

    def stranger(self):
        """For `with`: a limiter that remembers nothing, and so shows what the server has."""
        clock = self._options.get("clock")
        return contextlib.closing(Limiter(self.policy, store=self.server.url, clock=clock))

    def restart(self, keeping):
        """With "everything", "a snapshot" or "nothing". The snapshot is the last one saved."""
        if keeping == "everything":
            self.server.save()
        elif keeping == "nothing":
            self.server.empty()
        self.server.go_back()
