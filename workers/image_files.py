"""This module checks a study's files against their hashes before a worker reads them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from dicom_node.ledger.spool import Spool
from workers.watchdog import SLOWEST_BYTES_PER_SECOND, Watchdog


class StoredImage(Protocol):
    """A stored image has a path within the spool, and a checksum."""

    @property
    def path(self) -> str: ...

    @property
    def sha256(self) -> str: ...


class DamagedImagesError(Exception):
    """Some images are missing or altered."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths


def check(spool: Spool, watchdog: Watchdog, images: Iterable[StoredImage]) -> None:
    """Raise an error for the damaged ones, and allow each later step the time that the largest needs."""
    largest = 0
    damaged = []
    for image in images:
        with suppress(FileNotFoundError):
            largest = max(largest, (spool.root / image.path).stat().st_size)
        watchdog.allow(largest / SLOWEST_BYTES_PER_SECOND)
        if not spool.is_intact(image.path, image.sha256):
            damaged.append(image.path)
    if damaged:
        raise DamagedImagesError(damaged)
