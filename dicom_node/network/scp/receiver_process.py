"""This program reads associations for the node that started it, and so spreads intake over the cores.

The node passes each connection over a Unix socket, which is standard input here. Each message goes back to
the node once its image is synced, and the node commits and answers it. Standard output carries an empty line
each second as a sign of life, and a line for each bug.
"""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from dicom_node.errors import bug_log, log_bug
from dicom_node.logs import protect_patient_data
from dicom_node.network.messages import Message, ProtocolError
from dicom_node.network.scp.reader import MessageReader


def read_remotely(
    control: socket.socket, reader: MessageReader, connection: socket.socket
) -> Iterator[Message]:
    """Have the process at the other end of `control` run a reader, and yield or raise what that does."""
    channel, other_end = Pipe()
    with channel:
        try:
            with other_end:
                socket.send_fds(control, [b"."], [connection.fileno(), other_end.fileno()])
            channel.send(reader)
            while outcome := channel.recv():
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
        except EOFError:
            raise ConnectionAbortedError from None  # The process has died.
        finally:
            with suppress(OSError):  # Otherwise it might go on waiting for the caller.
                connection.shutdown(socket.SHUT_RD)


def main() -> None:
    """Read each connection in a thread, until the node closes its end, as it does however it dies."""
    protect_patient_data()
    bug_log.addHandler(logging.StreamHandler(sys.stdout))
    threading.Thread(target=_show_signs_of_life, daemon=True).start()
    with socket.socket(fileno=sys.stdin.fileno()) as control:
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            threading.Thread(target=_read, args=descriptors, daemon=True).start()
    os._exit(0)


def _read(connection_descriptor: int, channel_descriptor: int) -> None:
    with (
        suppress(OSError, EOFError),  # The node has given the association up.
        Connection(channel_descriptor) as channel,
        socket.socket(fileno=connection_descriptor) as connection,
    ):
        reader: MessageReader = channel.recv()
        try:
            for message in reader.messages(connection):
                channel.send(message)
        except (ProtocolError, OSError) as error:
            channel.send(error)
        except Exception as error:
            log_bug("An association", error)
        else:
            channel.send(None)


def _show_signs_of_life() -> None:
    with suppress(BrokenPipeError):
        while os.write(sys.stdout.fileno(), b"\n"):
            time.sleep(1)


if __name__ == "__main__":
    main()
