"""`hash-key`: the digest to put in a policy in place of an API key."""

import getpass
import sys
from hashlib import sha256

import webencodings

from ..core.caller import LONGEST_API_KEY
from .arguments import AsJson
from .failures import Misuse
from .output import Remarks, conclude, say


def hash_key(as_json: AsJson = False) -> None:
    """Read an API key from standard input, and print its digest for api_keys."""
    key = read_api_key()
    if key.lower().startswith("sha256:"):
        raise Misuse("that is a digest already; give the key itself")
    answer = {"digest": "sha256:" + sha256(key.encode()).hexdigest()}
    conclude(answer, lambda answer: say(answer["digest"]), Remarks(), as_json=as_json)


def read_api_key() -> str:
    """Read a key from standard input. An argument would show in shell history and in `ps`."""
    try:
        if sys.stdin is None:
            text = ""
        elif sys.stdin.isatty():
            text = getpass.getpass("API key: ")
        else:
            given = sys.stdin.buffer.read(8 * LONGEST_API_KEY)
            text, _ = webencodings.decode(given, "utf-8", errors="strict")
        key = text.encode().strip()  # as the middleware strips it
    except UnicodeError:
        raise Misuse("the key is not UTF-8 text") from None
    if not key:
        raise Misuse("no key was given; send it to standard input")
    if len(key.splitlines()) > 1:
        raise Misuse("standard input has several lines; give one key at a time")
    if len(key) > LONGEST_API_KEY:
        raise Misuse(f"the key is longer than {LONGEST_API_KEY} bytes, so it would never match")
    return key.decode()
