"""The other side of HL7, on hl7apy, which shares no code with the node's library."""

import socket
import threading
from contextlib import contextmanager
from itertools import count

from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message

from dicom_node.network.hl7.inbox import Inbox
from dicom_node.network.hl7.listener import Listener

HER = "ID-778899^^^NORTH^MR"
_numbers = count(1)


def segment(name, **fields):
    """`segment("OBR", _3="x")` has x as its third field."""
    numbered = {int(key[1:]): value for key, value in fields.items()}
    return "|".join([name, *(numbered.get(number, "") for number in range(1, max(numbered) + 1))])


def message(kind, *segments, at="20260301120000", sender="LAB", modes="|", charset="", processing="P"):
    header = f"MSH|^~\\&|{sender}|HOSPITAL|SCOPENODE||{at}||{kind}|M{next(_numbers)}|{processing}|2.5.1"
    return "\r".join([f"{header}|||{modes}||{charset}", *segments, ""])


def pid(patient=HER, name="", born="", sex=""):
    return f"PID|1||{patient}||{name}||{born}|{sex}"


def obx(code, value, kind="ST", status="F", sub_id=""):
    return f"OBX|1|{kind}|{code}|{sub_id}|{value}||||||{status}"


def oru(*observations, patient=HER, order="L1", test="PANEL", day="20260220", status="F", **header):
    request = segment("OBR", _1="1", _3=order, _4=test, _7=day, _25=status)
    return message("ORU^R01^ORU_R01", pid(patient), request, *observations, **header)


def orm(reason="", control="NW", patient=HER, accession="A1001", **header):
    request = segment("OBR", _1="1", _2="P1", _4="COL^Colonoscopy", _18=accession, _31=reason)
    return message("ORM^O01", pid(patient), f"ORC|{control}|P1", request, **header)


def a08(patient=HER, name="", born="", sex="", **header):
    return message("ADT^A08^ADT_A01", pid(patient, name, born, sex), **header)


def a40(former=HER, surviving="ID-NEW^^^NORTH^MR", name="", **header):
    return message("ADT^A40^ADT_A39", pid(surviving, name), f"MRG|{former}", **header)


def parsed(block, strict=False):
    level = VALIDATION_LEVEL.STRICT if strict else VALIDATION_LEVEL.TOLERANT
    return parse_message(block if isinstance(block, str) else block.decode(), level, find_groups=strict)


def answers(node, text, encoding="utf-8"):
    return Inbox(node.ledger, node.spool).receive(text.encode(encoding), "HL7@127.0.0.1")


def tell(node, text, expected="AA", encoding="utf-8"):
    """Hand a message to a stepped node, check its answer's code, and return that answer."""
    [answer] = answers(node, text, encoding)
    assert f"\rMSA{text[3]}{expected}{text[3]}".encode() in answer, answer
    return answer.decode(encoding)


@contextmanager
def listening(node):
    with socket.create_server(("127.0.0.1", 0)) as server:
        listener = Listener(node.ingest, server)
        listener.start()
        try:
            yield server.getsockname()
        finally:
            listener.stop()


def framed(text):
    return b"\x0b" + text.encode() + b"\x1c\r"


def next_answer(connection):
    """Return the next acknowledgement, or None if the node hangs up."""
    received = b""
    while not received.endswith(b"\x1c\r"):
        try:
            byte = connection.recv(1)
        except ConnectionError:
            return None
        if not byte:
            return None
        received += byte
    return parsed(received[1:-2])


class Chart:
    """A receiver that keeps what it gets, and gives `codes` in turn and then AA."""

    def __init__(self):
        self.received = []
        self.codes = []
        self.port = None

    def answer(self, text):
        self.received.append(text)
        control_id = parsed(text).msh.msh_10.value
        code = self.codes.pop(0) if self.codes else "AA"
        answered = f"AA|not-{control_id}" if code == "another's" else f"{code}|{control_id}|About Quux"
        return parsed(message("ACK^R01^ACK", f"MSA|{answered}")).to_mllp()

    def fields(self, name, position=-1):
        """Return the fields of each such segment of one message."""
        return [each.split("|") for each in self.received[position].split("\r") if each.startswith(name)]


@contextmanager
def chart_server(tls=None):
    chart = Chart()

    class Handler(AbstractHandler):
        def reply(self):
            return chart.answer(self.incoming_message)

    with MLLPServer("127.0.0.1", 0, {"ORU^R01^ORU_R01": (Handler,)}) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        chart.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield chart
        finally:
            server.shutdown()
