"""The last version of a policy file that a server accepted, kept for its later workers."""

import os
from contextlib import suppress
from pathlib import Path

from ..runtime.log import logger
from ..stores.server import can_share_files, server_pid


class LastGood:
    """Outside a server, it keeps nothing."""

    def __init__(self, policy_path: Path) -> None:
        self._name = f"policy:{policy_path.absolute()}"

    def read(self) -> bytes | None:
        with suppress(OSError):
            if (file := self._file()) is not None:
                return file.read_bytes()
        return None

    def keep(self, content: bytes) -> None:
        try:
            if self.read() != content and (file := self._file()) is not None:
                partial = file.with_suffix(f".{os.getpid()}")
                partial.touch(0o600)
                try:
                    partial.write_bytes(content)
                    partial.replace(file)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("new workers cannot be given a copy of the last good policy: %s", error)

    def forget(self) -> None:
        with suppress(OSError):
            if (file := self._file()) is not None:
                file.unlink()

    def _file(self) -> Path | None:
        pid = server_pid()
        if pid is None or not can_share_files():
            return None
        from ..stores.file.places import server_file

        return server_file(pid, self._name)
