"""The stored counts of refusals, format 1.

Each of the notes `refusals:v1:0` to `refusals:v1:255` is a JSON object. A member's name is a
count's key, and its value is an array of batches, oldest first. A batch is an array of the fields
of `Batch`. A key is 16 hex digits of BLAKE2b, of which the first two are its page.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Final, NamedTuple, TypeAlias

from ...core.units import MINUTE
from ...stores.contract import Note

_MOST_IN_A_PAGE: Final = 64
_MOST_BATCHES: Final = 32


class Batch(NamedTuple):
    # When these refusals stop counting.
    expires_at: int
    refusals: int


Batches: TypeAlias = list[Batch]


def count_key(who: str, limit_name: str, period: int, since: int) -> str:
    text = f"{who}\n{limit_name}\n{period}\n{since}"
    return blake2b(text.encode("utf-8", "replace"), digest_size=8).hexdigest()


def page_name(key: str) -> str:
    return f"refusals:v1:{int(key[:2], 16)}"


def total(batches: Batches) -> int:
    return sum([batch.refusals for batch in batches])


def combined(batches: Iterable[Batch], now: int) -> Batches:
    """The batches that still count, in order of expiry.

    While there are too many, the two that are closest in time become one, with the earlier expiry.
    """
    live = sorted([batch for batch in batches if batch.expires_at > now])
    while len(live) > _MOST_BATCHES:
        at = min(range(len(live) - 1), key=lambda n: live[n + 1].expires_at - live[n].expires_at)
        live[at : at + 2] = [Batch(live[at].expires_at, total(live[at : at + 2]))]
    return live


def read_page(text: str) -> dict[str, Batches]:
    """What the limiter could not have written is read as no counts."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        page = json.loads(text)
        return {key: [Batch(int(at), int(n)) for at, n in rows] for key, rows in page.items()}
    return {}


def with_added(text: str, added: Mapping[str, Batches], now: int) -> Note:
    """A full page keeps the highest counts in one half, and the newest of the rest in the other."""
    page = read_page(text)
    for key, batches in added.items():
        page[key] = page.pop(key, []) + batches
    page = {key: live for key, batches in page.items() if (live := combined(batches, now))}
    if (excess := len(page) - _MOST_IN_A_PAGE) > 0:
        highest = set(sorted(page, key=lambda key: total(page[key]))[-_MOST_IN_A_PAGE // 2 :])
        for key in [key for key in page if key not in highest][:excess]:
            del page[key]
    last = max((batch.expires_at for each in page.values() for batch in each), default=now)
    return Note(json.dumps(page, separators=(",", ":")), last - now + MINUTE)
