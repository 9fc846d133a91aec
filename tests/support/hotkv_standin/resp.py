"""The Redis wire protocol, versions 2 and 3. Arguments are `str`, with any bytes preserved."""

import re


class CommandError(Exception):
    """An error reply. Its first word is the error's code."""


class Status(str):
    """A simple-string reply."""


class Encoded(bytes):
    """A reply that is already in wire form."""


OK = Status("OK")


def to_bytes(text):
    return text.encode("utf-8", "surrogateescape")


def integer(text):
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or abs(int(text)) >= 2**63:
        raise CommandError("ERR value is not an integer or out of range")
    return int(text)


def expect_arguments(command, least, most=None):
    if len(command) - 1 < least or (most is not None and len(command) - 1 > most):
        raise CommandError(f"ERR wrong number of arguments for '{command[0].lower()}' command")


def unknown_command(command):
    return CommandError(f"ERR unknown command '{command[0]}'")


def encode(value, protocol=2):
    match value:
        case Encoded():
            return value
        case CommandError():
            return b"-%s\r\n" % to_bytes(re.sub(r"[\r\n]", " ", str(value)))
        case Status():
            return b"+%s\r\n" % to_bytes(value)
        case None:
            return b"_\r\n" if protocol == 3 else b"$-1\r\n"
        case int():
            return b":%d\r\n" % value
        case str():
            data = to_bytes(value)
            return b"$%d\r\n%s\r\n" % (len(data), data)
        case dict():
            header = b"%%%d\r\n" % len(value) if protocol == 3 else b"*%d\r\n" % (2 * len(value))
            return header + b"".join(encode(item, protocol) for item in flatten(value))
        case list():
            return b"*%d\r\n" % len(value) + b"".join(encode(item, protocol) for item in value)
    raise TypeError(f"cannot encode {value!r}")


def flatten(mapping):
    return [item for pair in mapping.items() for item in pair]


def take_command(buffer):
    """Remove one command from the front of a bytearray, or return None if it is incomplete."""
    count, position = _header(buffer, 0, b"*")
    if count is None:
        return None
    command = []
    for _ in range(count):
        size, position = _header(buffer, position, b"$")
        if size is None or len(buffer) < position + size + 2:
            return None
        command.append(buffer[position : position + size].decode("utf-8", "surrogateescape"))
        position += size + 2
    if not command:
        raise CommandError("ERR Protocol error: empty command")
    del buffer[:position]
    return command


def _header(buffer, start, kind):
    end = buffer.find(b"\r\n", start)
    digits = buffer[start + 1 : end]
    if buffer[start : start + 1] not in (b"", kind) or (end >= 0 and not digits.isdigit()):
        raise CommandError(f"ERR Protocol error: expected '{kind.decode()}' and a length")
    return (int(digits), end + 2) if end >= 0 else (None, start)


def read_reply(stream):
    """Read one whole reply from a binary file, without decoding it."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise ConnectionError("the server closed the connection")
    kind = line[:1]
    if kind in b"$=!" and (size := int(line[1:])) >= 0:
        line += stream.read(size + 2)
    elif kind in b"*~%":
        items = int(line[1:]) * (2 if kind == b"%" else 1)
        line += b"".join(read_reply(stream) for _ in range(items))
    return Encoded(line)
