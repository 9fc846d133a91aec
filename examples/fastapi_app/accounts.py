"""The example's accounts, in SQLite. Only digests of keys and passwords are stored."""

import hashlib
import hmac
import os
import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE = os.environ.get("NOTES_DATABASE") or Path(__file__).with_name("accounts.sqlite3")

# account, plan, API key, email
DEMO_ACCOUNTS = [
    ("hobbyist", "free", "demo-free", "free@example.com"),
    ("acme", "pro", "demo-pro", "pro@example.com"),
]
DEMO_PASSWORD = "correct horse"


def create() -> None:
    """Safe for several workers to run at once."""
    with closing(sqlite3.connect(DATABASE, timeout=30)) as db, db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS accounts (id TEXT PRIMARY KEY, plan TEXT,"
            " key_digest TEXT UNIQUE, email TEXT UNIQUE, salt BLOB, password_digest BLOB)"
        )
        for account, plan, key, email in DEMO_ACCOUNTS:
            salt = os.urandom(16)
            row = (account, plan, _key_digest(key), email, salt, _stretch(DEMO_PASSWORD, salt))
            db.execute("INSERT OR IGNORE INTO accounts VALUES (?, ?, ?, ?, ?, ?)", row)


def find_by_key(api_key: str) -> tuple[str, str] | None:
    """The account and its plan."""
    with closing(sqlite3.connect(DATABASE)) as db:
        query = "SELECT id, plan FROM accounts WHERE key_digest = ?"
        found: tuple[str, str] | None = db.execute(query, (_key_digest(api_key),)).fetchone()
    return found


def password_is_right(email: str, password: str) -> bool:
    with closing(sqlite3.connect(DATABASE)) as db:
        query = "SELECT salt, password_digest FROM accounts WHERE email = ?"
        salt, digest = db.execute(query, (email,)).fetchone() or (b"no such account", b"")
    return hmac.compare_digest(_stretch(password, salt), digest)


def _key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


def _stretch(password: str, salt: bytes) -> bytes:
    return hashlib.scrypt(password.encode(), salt=salt, n=2**14, r=8, p=1)
