"""IP addresses in all their spellings, and sets of networks."""

import ipaddress
from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import NamedTuple

# IPv4 is kept in its IPv6-mapped form, so that one comparison serves both families.
_MAPPED = 0xFFFF << 32
_NAT64 = 0x64FF9B << 96
_LONGEST_SPELLING = 100


class Address(NamedTuple):
    # The canonical spelling.
    text: str
    number: int


def parse_address(text: str, *, may_have_port: bool = True) -> Address | None:
    """Read an address, with or without a port or zone."""
    if len(text) > _LONGEST_SPELLING:
        return None
    text = text.strip(' \t\r\n\xa0\ufeff"')
    try:
        if ":" not in text:
            return Address(text, _MAPPED | int.from_bytes(inet_pton(AF_INET, text)))
        if text[0] == "[":
            text = text[1:].partition("]")[0]
        elif text.count(":") == 1:
            return parse_address(text.partition(":")[0])
        packed = inet_pton(AF_INET6, text.partition("%")[0])
    except (OSError, ValueError):
        # Some proxies append a port to an IPv6 address with no brackets.
        return parse_with_port(text) if may_have_port else None
    number = int.from_bytes(packed)
    if number >> 32 << 32 in (_MAPPED, _NAT64):
        return Address(inet_ntop(AF_INET, packed[12:]), _MAPPED | number & 0xFFFFFFFF)
    return Address(inet_ntop(AF_INET6, packed), number)


def parse_with_port(text: str) -> Address | None:
    """Read ADDRESS:PORT, where what follows the last colon is known to be the port."""
    host, _, port = text.strip().rpartition(":")
    return parse_address(host, may_have_port=False) if port.isdecimal() else None


def split_last_hop(hops: str) -> tuple[str, str | None]:
    """The earlier hops of a forwarded list, and its last one if that is an address."""
    earlier, _, last = hops.rstrip(", \t").rpartition(",")
    address = parse_address(last.strip())
    return earlier, address.text if address else None


def ipv6_network(address: str, prefix: int) -> str:
    number = int.from_bytes(inet_pton(AF_INET6, address)) >> (128 - prefix) << (128 - prefix)
    return f"{inet_ntop(AF_INET6, number.to_bytes(16))}/{prefix}"


class Networks:
    """A set of networks, tested in one look-up for each distinct prefix length."""

    def __init__(
        self, networks: Iterable[ipaddress.IPv4Network | ipaddress.IPv6Network] = ()
    ) -> None:
        by_host_bits: dict[int, set[int]] = {}
        for network in networks:
            host_bits = network.max_prefixlen - network.prefixlen
            number = int(network.network_address) | (_MAPPED if network.version == 4 else 0)
            by_host_bits.setdefault(host_bits, set()).add(number >> host_bits)
        self._groups = tuple(by_host_bits.items())

    def __bool__(self) -> bool:
        return bool(self._groups)

    def holds(self, number: int) -> bool:
        for host_bits, prefixes in self._groups:  # noqa: SIM110 - a generator is slower
            if number >> host_bits in prefixes:
                return True
        return False


PRIVATE_NETWORKS = Networks(
    map(
        ipaddress.ip_network,
        (
            "10.0.0.0/8",
            "100.64.0.0/10",
            "127.0.0.0/8",
            "169.254.0.0/16",
            "172.16.0.0/12",
            "192.168.0.0/16",
            "::1/128",
            "fc00::/7",
            "fe80::/10",
        ),
    )
)
