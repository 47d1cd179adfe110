"""What the receiving and the sending side share."""

import socket

from pynetdicom import AE, _config, evt
from pynetdicom.events import Event

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000


def application_entity(ae_title: str) -> AE:
    _config.LOG_HANDLER_LEVEL = "none"  # Otherwise every message is described, to a log that is off.
    entity = AE(ae_title)
    entity.maximum_pdu_size = 1 << 20
    entity.connection_timeout = 5
    entity.acse_timeout = 10
    entity.dimse_timeout = 30
    entity.network_timeout = 300
    return entity


def _send_at_once(event: Event) -> None:
    """Nagle's algorithm adds 40 ms to each small message."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


NO_DELAY = (evt.EVT_CONN_OPEN, _send_at_once)
