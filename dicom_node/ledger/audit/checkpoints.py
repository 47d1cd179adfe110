"""This module keeps signed checkpoints of the audit log, outside the database.

A hash chain alone cannot show that its end was cut off.
"""

import os
import re
import tempfile
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dicom_node.errors import UserError
from dicom_node.ledger.audit.log import damaged, head
from dicom_node.ledger.database import Ledger
from dicom_node.settings import Settings

LINE = re.compile(r"(\d{1,18}) ([0-9a-f]{64}) ([0-9a-f]{128})")


class Checkpoints:
    """The checkpoints are lines in a file, each with a row's number, its hash and a signature."""

    def __init__(self, settings: Settings) -> None:
        self.path = settings.checkpoints_file
        self.key_path = settings.audit_key or settings.data_dir / "audit-key.pem"
        self._lock = threading.Lock()
        self._last_signed_row = 0

    def create_key(self) -> None:
        """Create the signing key, unless it exists."""
        if not self.key_path.exists():
            pem = Ed25519PrivateKey.generate().private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            with tempfile.NamedTemporaryFile(dir=self.key_path.parent, delete=False, buffering=0) as file:
                file.write(pem)
                os.fsync(file.fileno())
            Path(file.name).replace(self.key_path)

    @property
    def public_key(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def write(self, ledger: Ledger) -> None:
        """Sign the newest audit row, unless this process has done so already."""
        with self._lock, ledger.read() as session:
            row, row_hash = head(session)
            if row > self._last_signed_row:
                signature = self._key.sign(f"{row} {row_hash}".encode()).hex()
                with self.path.open("a") as file:
                    # The line break comes first, to fence off a line that a crash left unfinished.
                    file.write(f"\n{row} {row_hash} {signature}")
                    file.flush()
                    os.fsync(file.fileno())
                self._last_signed_row = row

    def read(self, public_key: str | None = None) -> dict[int, set[str]]:
        """Return the hashes that the checkpoints give for each row.

        Only the last checkpoint's signature is checked, since the chain vouches for the rows before it.
        """
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        checkpoints = [match.groups() for match in map(LINE.fullmatch, lines) if match]
        hashes: dict[int, set[str]] = {}
        for row, row_hash, _ in checkpoints:
            hashes.setdefault(int(row), set()).add(row_hash)
        if checkpoints:
            row, row_hash, signature = max(checkpoints, key=lambda line: int(line[0]))
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key or self.public_key))
            try:
                key.verify(bytes.fromhex(signature), f"{row} {row_hash}".encode())
            except InvalidSignature as error:
                raise damaged(f"the checkpoint of row {row} is not signed with this key") from error
        return hashes

    @cached_property
    def _key(self) -> Ed25519PrivateKey:
        with suppress(ValueError, TypeError):
            key = serialization.load_pem_private_key(self.key_path.read_bytes(), None)
            if isinstance(key, Ed25519PrivateKey):
                return key
        raise UserError(f"{self.key_path} is no Ed25519 key without a passphrase. Restore it from a backup.")
