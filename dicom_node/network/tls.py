"""This module sets up TLS 1.2 or later, as BCP 195 asks. Both sides show a certificate."""

import ssl

from dicom_node.errors import UserError
from dicom_node.settings.peers import Tls

HANDSHAKE = b"\x16"
"""A connection that starts with this byte speaks TLS."""


def context(tls: Tls, *, server: bool = False) -> ssl.SSLContext:
    """Build the TLS context of a client or a server from the configured files."""
    purpose = ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH
    try:
        ssl_context = ssl.create_default_context(purpose, cafile=tls.authority)
        if tls.certificate:
            ssl_context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        files = ", ".join(str(path) for _, path in tls if path)
        raise UserError(
            f"Cannot use {files} for TLS: {error.strerror}. They must be PEM files, and the key must "
            "belong to the certificate and have no passphrase."
        ) from error
    ssl_context.verify_mode = ssl.CERT_REQUIRED
    return ssl_context
