"""This module makes the console's own certificate, for a site that has not named one."""

import ipaddress
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from dicom_node.console.address import console_url
from dicom_node.settings import Settings

LIFETIME = timedelta(days=825)  # Apple's systems accept no more.
RENEWAL = timedelta(days=30)
PEM = serialization.Encoding.PEM


def self_signed(settings: Settings) -> tuple[Path, Path, str]:
    """Return the certificate's file, its key's file and its fingerprint.

    The certificate is kept, so that clients need to trust it only once.
    """
    file = settings.data_dir / "console.crt"
    key_file = settings.data_dir / "console.key"
    host = urlsplit(console_url(settings)).hostname or socket.gethostname()
    certificate = (
        x509.load_pem_x509_certificate(file.read_bytes()) if file.exists() and key_file.exists() else None
    )
    if certificate is None or not _is_current(certificate, host):
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _signed(key, host)
        file.unlink(missing_ok=True)
        key_file.touch(0o600)
        key_file.write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        file.write_bytes(certificate.public_bytes(PEM))
    return file, key_file, certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def _is_current(certificate: x509.Certificate, host: str) -> bool:
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return _name(host) in names and certificate.not_valid_after_utc > datetime.now(UTC) + RENEWAL


def _signed(key: ec.EllipticCurvePrivateKey, host: str) -> x509.Certificate:
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ScopeNode console")])
    start = datetime.now(UTC) - timedelta(hours=1)
    names = x509.SubjectAlternativeName(map(_name, sorted({host, "localhost", "127.0.0.1"})))
    return (
        x509.CertificateBuilder(
            subject, subject, key.public_key(), x509.random_serial_number(), start, start + LIFETIME
        )
        .add_extension(names, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
