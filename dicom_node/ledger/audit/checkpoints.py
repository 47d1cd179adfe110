"""Signed notes of the audit chain's end, kept apart: a chain cannot show that its tail was cut off."""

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
    def __init__(self, settings: Settings) -> None:
        self.path = settings.checkpoints_file
        self.key_path = settings.audit_key or settings.data_dir / "audit-key.pem"
        self._lock, self._written = threading.Lock(), 0

    def create_key(self) -> None:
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
        with self._lock, ledger.read() as session:
            row, row_hash = head(session)
            if row > self._written:
                signature = self._key.sign(f"{row} {row_hash}".encode()).hex()
                with self.path.open("a") as file:
                    file.write(
                        f"\n{row} {row_hash} {signature}"
                    )  # The break comes first, to fence off a torn line.
                    file.flush()
                    os.fsync(file.fileno())
                self._written = row

    def read(self, public_key: str | None = None) -> dict[int, set[str]]:
        """The hashes noted for each row. The last one's signature is checked, and the chain does the rest."""
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        noted = [match.groups() for match in map(LINE.fullmatch, lines) if match]
        hashes: dict[int, set[str]] = {}
        for row, row_hash, _ in noted:
            hashes.setdefault(int(row), set()).add(row_hash)
        if noted:
            row, row_hash, signature = max(noted, key=lambda line: int(line[0]))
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
