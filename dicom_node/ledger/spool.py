"""Files on disk. A file is either whole and synced, or absent."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ABANDONED_AFTER_SECONDS = 3600


class Stored(NamedTuple):
    path: str
    sha256: str


class Spool:
    """Files are named by their content, so nothing is overwritten and no UID becomes a path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        for folder in "incoming", "images", "results":
            (root / folder).mkdir(parents=True, exist_ok=True)
        for folder_made in root, root.parent:
            _sync(folder_made)
        for partial in (root / "incoming").iterdir():
            with suppress(FileNotFoundError):  # Another process may be finishing it.
                if time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    partial.unlink()

    def store(self, prefix: str, content: bytes) -> Stored:
        sha256 = hashlib.sha256(content).hexdigest()
        stored = Stored(f"{prefix}{sha256}.dcm", sha256)
        descriptor, name = tempfile.mkstemp(dir=self.root / "incoming")
        partial, whole = Path(name), self.root / stored.path
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            partial.replace(whole)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        _sync(whole.parent)
        return stored

    def discard(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
