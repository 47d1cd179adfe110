"""Lets an association's two threads sleep until there is work.

pynetdicom has each look for work a thousand times a second. That delays every message, and with
dozens of senders it leaves no time for anything else. Its loops ask `ready` and `get_msg`, so those wait.
"""

import queue
import select
import socket
import ssl
from contextlib import suppress
from typing import Any, cast

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AssociationSocket

LONGEST_WAIT = 0.25
"""The loops also watch their timeouts."""
DATA_TRANSFER, SEND_DATA = "Sta6", "Evt9"
"""Of the state machine in PS3.8 9.2."""


class WaitingSocket(AssociationSocket):
    bell: socket.socket
    """Rung when there is something to send."""

    @property
    def ready(self) -> bool:
        dul, connection = self.assoc.dul, self.socket
        buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()
        if connection and not buffered and dul.state_machine.current_state == DATA_TRANSFER:
            with suppress(OSError, ValueError):
                if (
                    dul.event_queue.empty()
                    and self.bell in select.select([connection, self.bell], [], [], LONGEST_WAIT)[0]
                ):
                    self.bell.recv(4096)
                    if isinstance(next(iter(list(dul.to_provider_queue.queue)), None), P_DATA):
                        dul.event_queue.put(SEND_DATA)  # As the loop would, after sleeping once more.
                        return False
        return super().ready


def wait_for_work(association: Association) -> None:
    """For an acceptor, which sends nothing of its own accord."""
    dul, dimse = association.dul, association.dimse
    connection = cast(WaitingSocket, dul.socket)
    connection.bell, button = socket.socketpair()
    connection.__class__ = WaitingSocket
    send_pdu = dul.send_pdu

    def send_and_ring(primitive: Any) -> None:
        send_pdu(primitive)
        with suppress(OSError):
            button.send(b"!", socket.MSG_DONTWAIT)

    def get_message(block: bool = False) -> Any:
        with suppress(queue.Empty):
            return dimse.msg_queue.get(dul.state_machine.current_state == DATA_TRANSFER, LONGEST_WAIT)
        return None, None

    def on_transition(event: Event) -> None:
        if event.current_state == DATA_TRANSFER != event.next_state:
            dimse.msg_queue.put((None, None))

    def on_close(_: Event) -> None:
        connection.bell.close()
        button.close()

    dul.send_pdu, dimse.get_msg = send_and_ring, get_message  # type: ignore[method-assign]
    association.bind(evt.EVT_FSM_TRANSITION, on_transition)
    association.bind(evt.EVT_CONN_CLOSE, on_close)
