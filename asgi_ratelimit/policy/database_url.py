"""The URLs of SQLite and PostgreSQL. No message here repeats one, since it may hold a password."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from ..core.errors import install_hint, suggest
from .store_options import ENCODING_ADVICE, located

_POSTGRES_FILE = re.compile(
    r"(?<=[?&])(sslrootcert|sslcert|sslkey|sslcrl|sslcrldir|passfile)=([^&@]+)(?=&|$)"
)


def sqlite_path(rest: str) -> str:
    """The file's path. `rest` is what follows `sqlite://`."""
    path = unquote(rest[1:])
    if not rest or path in ("", ":memory:"):
        raise ValueError("name a file, as in 'sqlite:///limits.db', or else use 'memory://'")
    if "?" in rest:
        raise ValueError("'sqlite://' takes no options; for a wait, set 'store_timeout'")
    if (
        not rest.startswith("/")
        or path.endswith("/")
        or not path.replace("\xa0", " ").isprintable()
    ):
        raise ValueError(
            "write three slashes before a relative file and four before an absolute one: "
            "'sqlite:///limits.db' or 'sqlite:////var/lib/app/limits.db'"
        )
    if path.startswith("~"):
        raise ValueError("'~' is not expanded; write 'sqlite:///${HOME}/limits.db'")
    return path


def with_located_files(conninfo: str, folder: Path | None) -> str:
    """libpq would look for each file in whatever the working folder is when it connects."""

    def absolute(found: re.Match[str]) -> str:
        name, path = found[1], unquote(found[2])
        is_keyword = path == "system" or (name == "sslkey" and ":" in path)  # OpenSSL's engine:key
        return found[0] if is_keyword else f"{name}={quote(located(path, folder))}"

    return _POSTGRES_FILE.sub(absolute, conninfo)


def postgres_address(conninfo: str) -> str:
    """Check the URL as libpq reads it, and give the hosts, ports and database, for logs."""
    try:
        import psycopg  # not at the top: only a policy that names it should pay for this import
    except ImportError:
        raise ValueError(f"PostgreSQL needs psycopg; {install_hint('postgres')}") from None

    malformed = ValueError(f"the URL is malformed; {ENCODING_ADVICE}, and any %")
    if not conninfo.replace("\xa0", " ").isprintable():
        raise ValueError("the URL holds a character that cannot be seen; remove or encode it")
    # As for libpq, the credentials end at the first @, unless a slash comes before it.
    rest = conninfo.partition("://")[2]
    address, _, query = re.sub(r"^[^@/]*@", "", rest).partition("?")
    # Either way, part of a password would be taken for the host or the database, and be logged.
    if "@" in address or re.match(r"[^@/]*[?&]password=[^@/]*@", rest):
        raise malformed
    if "=" in address:
        raise ValueError("options go after a question mark: 'postgresql://host/db?sslmode=require'")
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name == "ssl" and value != "true":  # asyncpg's spelling
            raise ValueError("in place of 'ssl', write 'sslmode', as in '?sslmode=require'")
        if name not in known and name != "ssl":  # libpq reads `ssl=true` as `sslmode=require`
            raise ValueError(f"an option in the URL is unknown to libpq; {suggest(name, known)}")
    try:
        options = psycopg.conninfo.conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError):
        raise malformed from None
    ports = str(options.get("port", "")).split(",")
    if not all(re.fullmatch("[0-9]{1,5}", x) and 0 < int(x) < 2**16 for x in ports if x):
        raise ValueError(f"the port is malformed; write 'host:5432', and {ENCODING_ADVICE}")
    return address
