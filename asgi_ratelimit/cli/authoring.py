"""The commands that help to write a policy: hash-key and schema."""

import json

from ..core.caller import api_key_digest
from ..policy.schema import PolicyFile
from .callers import read_api_key
from .output import Misuse, Report


def hash_key(report: Report) -> None:
    """Read an API key from standard input, and print its digest for api_keys."""
    key = read_api_key()
    if key.lower().startswith("sha256:"):
        raise Misuse("that is a digest already; give the key itself")
    report.findings["digest"] = "sha256:" + api_key_digest(key).hex()
    report.say(report.findings["digest"])


def schema(report: Report) -> None:
    """Print the JSON Schema of a policy file, for editors."""
    print(json.dumps(PolicyFile.as_json_schema(), indent=2))
    report.as_json = False  # the schema is all that is printed, with or without --json
