"""The last version of a policy file that a server accepted, kept for its later workers."""

import os
from contextlib import suppress
from pathlib import Path

from ..runtime.log import logger
from ..runtime.places import file_of_workers


class LastGood:
    """It keeps nothing in a process that is not a worker, so a fresh start never reads it."""

    def __init__(self, policy_path: Path) -> None:
        self._name = f"policy:{policy_path.absolute()}"

    def read(self) -> bytes | None:
        with suppress(OSError):
            if (file := file_of_workers(self._name)) is not None:
                return file.read_bytes()
        return None

    def keep(self, content: bytes) -> None:
        try:
            if self.read() != content and (file := file_of_workers(self._name)) is not None:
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
            if (file := file_of_workers(self._name)) is not None:
                file.unlink()
