"""Callers' names as `top`, `bans` and the log print them, such as `user:ann`."""

from ..core.address import parse_address
from ..core.caller import Caller, caller_named, readable_name
from ..policy.model import Policy
from .failures import Misuse


def name_of(caller: Caller, policy: Policy) -> str:
    return readable_name(caller, policy.who(caller))


def named_caller(key: str, policy: Policy) -> Caller | None:
    """The caller, if KEY is such a name or a bare address."""
    kind, colon, rest = key.partition(":")
    if colon and kind in ("id", "user", "key"):
        if not rest:
            raise Misuse(f"KEY has nothing after '{kind}:'; is a shell variable unset?")
        caller = caller_named(key)
    elif colon and kind == "ip":
        caller = _address_named(rest, policy)
    elif parse_address(key):
        caller = Caller.from_ip(key)
    else:
        return None
    if policy.who(Caller(key)) in policy.customers:
        raise Misuse(
            f"KEY is both a customer's id and another caller's name; for the customer, give "
            f"{name_of(Caller(key), policy)}, and for the other, --user ID, --ip ADDRESS or the id"
        )
    return caller


def _address_named(text: str, policy: Policy) -> Caller:
    address, slash, _ = text.partition("/")
    if not parse_address(address):
        raise Misuse("KEY: expected an address after 'ip:', as in ip:203.0.113.7")
    caller = Caller.from_ip(address)
    if slash and not policy.who(caller).endswith(text.removeprefix(address)):
        raise Misuse("KEY is a network, and not one caller; to block a network, use identity.deny")
    return caller
