"""This module looks up the addresses from which a configured peer may call."""

import logging
import socket

log = logging.getLogger(__name__)


def addresses(host: str | None) -> set[str]:
    """Return a host's IP addresses, each also as an IPv6 socket would report it."""
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)} if host else set()
    except socket.gaierror:
        log.warning("Cannot look up the peer %s. Check its name in the settings.", host)
        return set()
    return found | {f"::ffff:{address}" for address in found}
