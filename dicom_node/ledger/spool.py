"""Files on disk. The ledger names a file only once it is whole and synced."""

import errno
import hashlib
import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

GATHERED_BYTES, GATHERED_PIECES = 1 << 19, 256


class Stored(NamedTuple):
    path: str
    sha256: str


class Spool:
    """Each file has a new random name, so nothing is overwritten and no UID becomes a path.

    Until the ledger has it, a file has a marker in `incoming`, by which it is found after a crash.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(0o700, parents=True, exist_ok=True)
        for folder in "incoming", "images", "results":
            (root / folder).mkdir(0o700, exist_ok=True)
        for folder_made in root, root.parent:
            _sync(folder_made)

    def store(self, prefix: str, content: bytes) -> Stored:
        draft = Draft(self, prefix)
        try:
            draft.write(content)
            return draft.finish()
        except OSError:
            draft.abandon()
            raise

    def mark(self, path: str) -> None:
        self._marker(path).touch(0o600)

    def entered(self, path: str) -> None:
        """Call it once the transaction that names the file is committed."""
        self._marker(path).unlink(missing_ok=True)

    def discard(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)
        self.entered(path)

    def unclaimed(self, seconds: float) -> list[str]:
        """Files that have been left alone for so long, and that the ledger may never have heard of."""
        paths = []
        for marker in (self.root / "incoming").iterdir():
            path = marker.name.replace("+", "/", 1)
            with suppress(FileNotFoundError):  # Another process may be finishing it.
                written = self.root / path if (self.root / path).exists() else marker
                if time.time() - written.stat().st_mtime >= seconds:
                    paths.append(path)
        return paths

    def check_room(self) -> None:
        """Images leave room for results and the ledger. Without it, nothing could be delivered or purged."""
        disk = shutil.disk_usage(self.root)
        if disk.free < reserve(disk.total):
            raise OSError(errno.ENOSPC, "the spool's disk is nearly full")

    def _marker(self, path: str) -> Path:
        return self.root / "incoming" / path.replace("/", "+", 1)


class Draft:
    """A file that is being written."""

    def __init__(self, spool: Spool, prefix: str) -> None:
        self.spool, self.path, self.size = spool, f"{prefix}{uuid.uuid4().hex}.dcm", 0
        self.digest, self.pieces, self.written = hashlib.sha256(), list[bytes | memoryview](), 0
        spool.mark(self.path)
        try:
            self.file = (spool.root / self.path).open("xb")
        except OSError:
            spool.discard(self.path)
            raise

    def write(self, content: bytes | memoryview) -> None:
        """Small pieces are gathered, since threads change places at every call to the system."""
        self.pieces.append(content)
        self.size += len(content)
        if self.size - self.written >= GATHERED_BYTES or len(self.pieces) >= GATHERED_PIECES:
            self.flush()

    def flush(self) -> None:
        if self.pieces:
            content, self.pieces, self.written = b"".join(self.pieces), [], self.size
            self.file.write(content)
            self.file.flush()
            self.digest.update(content)

    def finish(self) -> Stored:
        with self.file:
            self.flush()
            os.fsync(self.file.fileno())
        _sync((self.spool.root / self.path).parent)
        return Stored(self.path, self.digest.hexdigest())

    def abandon(self) -> None:
        with suppress(OSError):  # Closing writes what is buffered, for which there may be no room.
            self.file.close()
        self.spool.discard(self.path)


def reserve(disk_size: int) -> int:
    return min(10**9, disk_size // 20)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
