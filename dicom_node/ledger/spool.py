"""The spool keeps images and results on disk. The ledger names a file only once it is whole and synced."""

import errno
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

lazy from sqlalchemy.orm import Session

from models.card import file_sha256

FOLDERS = ("incoming", "images", "results")
PROBE = "images/probe"
AFTER_COMMIT = "after commit"
"""Under this key, a writing session's `info` lists what to do once it has committed."""
BUFFER_BYTES = 1 << 20

_SYNCS = ThreadPoolExecutor(32, "sync")


class StoredFile(NamedTuple):
    """A stored file has a path within the spool, and a checksum."""

    path: str
    sha256: str


class SpoolUnavailableError(OSError):
    """The spool is not mounted. That says nothing about any one file."""

    def __init__(self, *_unpickled: object) -> None:
        super().__init__(errno.ENODEV, "the spool is not there; check that it is mounted")


class Spool:
    """A spool gives each file a new random name, so nothing is overwritten and no UID becomes a path.

    While the ledger may not name a file, it has a marker in `incoming`, by which it is found after a crash.
    """

    def __init__(self, root: Path, spool_id: str) -> None:
        self.root = root
        self.id = spool_id
        self.id_file = root / "spool-id.txt"

    @classmethod
    def create(cls, root: Path, spool_id: str) -> Self:
        """Create a spool's folders, and write the ID that ties it to its ledger."""
        spool = cls(root, spool_id)
        root.mkdir(0o700, parents=True, exist_ok=True)
        for folder in FOLDERS:
            (root / folder).mkdir(0o700, exist_ok=True)
        spool.id_file.touch(0o600)
        spool.id_file.write_text(f"{spool_id}\n")
        for made in spool.id_file, root, root.parent:
            _sync(made)
        return spool

    def check_available(self) -> None:
        """Raise an error unless the spool is mounted and belongs to this ledger."""
        with suppress(FileNotFoundError, NotADirectoryError):
            is_ours = self.id_file.read_text(errors="replace").strip() == self.id
            if is_ours and all((self.root / folder).is_dir() for folder in FOLDERS):
                return
        raise SpoolUnavailableError

    def check_writable(self) -> None:
        self.check_available()
        self.mark(PROBE)
        self.unmark(PROBE)

    def check_room(self) -> None:
        """Raise an error if the disk is nearly full.

        Results and the ledger need room too. Without it, nothing could be delivered or purged.
        """
        disk = shutil.disk_usage(self.root)
        if disk.free < reserve(disk.total):
            raise OSError(errno.ENOSPC, "the spool's disk is nearly full")

    def is_intact(self, path: str, sha256: str) -> bool:
        """Tell whether a file is still what the ledger says. An error means that this cannot be told now."""
        file = self.root / path
        try:
            if file.is_file() and file_sha256(file) == sha256:
                return True
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
        self.check_available()
        return False

    def store(self, prefix: str, content: bytes) -> StoredFile:
        """Write and sync a new file. It keeps its marker until the caller removes that."""
        file = NewFile(self, prefix)
        try:
            file.write(content)
            return file.finish()
        except OSError:
            file.abandon()
            raise

    def mark(self, path: str) -> None:
        """Give a file a marker, which says that the ledger may not name it."""
        self._marker(path).touch(0o600)

    def unmark(self, path: str) -> None:
        """Remove a file's marker, once the transaction that names the file is committed."""
        self._marker(path).unlink(missing_ok=True)

    def discard(self, path: str) -> None:
        """Delete a file and its marker."""
        (self.root / path).unlink(missing_ok=True)
        self.unmark(path)

    def keep_on_commit(self, session: Session, path: str) -> None:
        """Remove a file's marker once this transaction is committed."""
        session.info[AFTER_COMMIT].append(partial(self.unmark, path))

    def discard_on_commit(self, session: Session, path: str) -> None:
        """Delete a file once this transaction is committed."""
        self.mark(path)  # A crash after the commit then leaves no file unaccounted for.
        session.info[AFTER_COMMIT].append(partial(self.discard, path))

    def marked(self) -> dict[str, int]:
        """Return the size of each file that has a marker."""
        sizes = {}
        for marker in (self.root / "incoming").iterdir():
            path = marker.name.replace("+", "/", 1)
            sizes[path] = 0
            with suppress(FileNotFoundError):
                sizes[path] = (self.root / path).stat().st_size
        return sizes

    def _marker(self, path: str) -> Path:
        return self.root / "incoming" / path.replace("/", "+", 1)


class NewFile:
    """A new file is written to the spool in chunks, and hashed on the way."""

    def __init__(self, spool: Spool, prefix: str) -> None:
        self.spool = spool
        self.path = f"{prefix}{uuid.uuid4().hex}.dcm"
        self.size = 0
        self.digest = hashlib.sha256()
        self.buffer = io.BytesIO()
        spool.mark(self.path)
        try:
            self.file = (spool.root / self.path).open("xb")
        except OSError:
            spool.discard(self.path)
            raise

    def write(self, content: bytes | memoryview) -> None:
        """Buffer small writes: each system call releases the GIL."""
        self.size += self.buffer.write(content)
        if self.buffer.tell() >= BUFFER_BYTES:
            self._flush()

    @property
    def stored(self) -> StoredFile:
        """Return the path and the checksum of the finished file."""
        return StoredFile(self.path, self.digest.hexdigest())

    def finish(self) -> StoredFile:
        """Close the file, and sync it and its folder to disk."""
        self._flush()
        self._close(b"")
        return self.stored

    @contextmanager
    def finishing(self) -> Iterator[io.BufferedIOBase]:
        """Finish the file on another thread, while the block reads its content."""
        is_in_memory = self.buffer.tell() == self.size
        if not is_in_memory:
            self._flush()
        path = self.spool.root / self.path
        with self.buffer.getbuffer()[: self.buffer.tell()] as rest:
            closing = _SYNCS.submit(self._close, rest)
            try:
                self.digest.update(rest)
                with nullcontext(self.buffer) if is_in_memory else path.open("rb") as content:
                    yield content
            finally:
                wait([closing])
        closing.result()

    def abandon(self) -> None:
        """Close and delete the unfinished file."""
        with suppress(OSError):  # Closing writes what is buffered, for which there may be no room.
            self.file.close()
        with suppress(OSError):  # Its marker stays, by which it is cleaned up later.
            self.spool.discard(self.path)

    def _flush(self) -> None:
        """Write the buffer out. It is then filled again from its start, since new memory is slow to get."""
        with self.buffer.getbuffer()[: self.buffer.tell()] as content:
            self.file.write(content)
            self.digest.update(content)
        self.file.flush()
        self.buffer.seek(0)

    def _close(self, rest: bytes | memoryview) -> None:
        with self.file:
            self.file.write(rest)
            self.file.flush()
            os.fsync(self.file.fileno())
        _sync((self.spool.root / self.path).parent)


def reserve(disk_size: int) -> int:
    """Return how many bytes of a disk are kept free of images."""
    return min(10**9, disk_size // 20)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
