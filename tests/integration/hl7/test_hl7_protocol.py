"""The listener's framing, acknowledgements, character sets and limits."""

import gc
import socket
import weakref
from contextlib import ExitStack

import pytest
from sqlalchemy.exc import OperationalError

from dicom_node.ledger.tables import ClinicalRecord, Order
from dicom_node.network import tls
from dicom_node.network.hl7 import listener
from dicom_node.network.hl7.message import MAX_BYTES, MAX_DELIMITERS, read, standard
from dicom_node.settings.peers import Tls
from tests.support.certificates import authority, certificate
from tests.support.hl7_peers import (
    answers,
    framed,
    listening,
    message,
    next_answer,
    obx,
    orm,
    oru,
    parsed,
    pid,
    tell,
)
from tests.support.programs import BIN, background, free_port, wait_for_port

LSIL = obx("10524-7", "LSIL")


def code(connection):
    return next_answer(connection).msa.msa_1.value


def test_messages_in_pieces_in_a_row_and_too_large(node):
    with listening(node) as address, socket.create_connection(address, 10) as connection:
        first, second = oru(LSIL), oru(LSIL, order="L2")
        connection.sendall(framed(first)[:20])
        connection.sendall(framed(first)[20:] + b"\n" + framed(second.replace("\r", "\r\n")))
        for text in first, second:
            answer = next_answer(connection)
            assert answer.msa.to_er7() == f"MSA|AA|{parsed(text).msh.msh_10.value}"
        assert len(node.rows(ClinicalRecord.id)) == 2
        large = oru(LSIL, obx("PDF", "A" * 2 * MAX_BYTES, "ED"), order="L3")
        connection.sendall(framed(large))
        assert next_answer(connection).msa.to_er7() == f"MSA|AR|{large.split('|')[9]}|its size is over 4 MB"
        connection.sendall(framed("Good morning") + framed(first))
        assert [code(connection), code(connection)] == ["AR", "AA"]
    assert len(node.rows(ClinicalRecord.id)) == 2


def test_only_peers_hosts_are_heard(node):
    node.start()
    with listening(node) as address, socket.create_connection(address, 10) as connection:
        assert next_answer(connection) is None
    node.start(hl7_senders=["localhost"])
    with listening(node) as address, ExitStack() as stack:
        oldest, *_, newest = (
            stack.enter_context(socket.create_connection(address, 10))
            for _ in range(listener.MAX_CONNECTIONS + 1)
        )
        newest.sendall(framed(oru(LSIL)))
        assert (code(newest), next_answer(oldest)) == ("AA", None)


def test_a_sender_with_tls_must_use_it(node, tmp_path):
    files = certificate("node", authority(tmp_path))
    node.start(hl7_senders=[{"host": "127.0.0.1", "tls": True}], tls=files)
    with listening(node) as address:
        with socket.create_connection(address, 10) as plain:
            plain.sendall(framed(oru(LSIL)))
            assert next_answer(plain) is None
        context = tls.context(Tls(**files))
        with context.wrap_socket(
            socket.create_connection(address, 10), server_hostname="localhost"
        ) as secure:
            secure.sendall(framed(oru(LSIL)))
            assert code(secure) == "AA"


def test_enhanced_mode(node):
    for modes, good, bad in [
        ("AL|NE", ["CA"], ["CE"]),
        ("AL|AL", ["CA", "AA"], ["CE"]),
        ("NE|AL", ["AA"], ["AE"]),
        ("ER|SU", ["AA"], ["CE"]),
        ("NE|NE", [], []),
    ]:
        for observation, expected in (LSIL, good), (obx("10524-7", "Quux"), bad):
            given = answers(node, oru(observation, modes=modes))
            assert [parsed(each, strict=True).msa.msa_1.value for each in given] == expected, modes


def test_a_bad_message_is_told_the_cause(node):
    for text, expected, cause in [
        (message("SIU^S12", pid()), "AR", "MSH-9"),
        (oru(LSIL, processing="T"), "AR", "MSH-11"),
        (oru(LSIL, charset="EBCDIC"), "AR", "MSH-18"),
        (oru(LSIL) + oru(LSIL), "AR", "several messages"),
        (oru(LSIL, "NTE" + "|" * MAX_DELIMITERS), "AR", "delimiters"),
        (message("ADT^A08", *[pid()] * 201), "AE", "over 200"),
        (oru(LSIL, patient=""), "AE", "PID-3"),
        (oru(LSIL, day="20260230"), "AE", "OBR-7"),
        (oru(LSIL, day="2026"), "AE", "OBR-7"),
        (message("ORU^R01", pid()), "AE", "no OBR"),
        (message("ADT^A40", pid()), "AE", "no MRG"),
        (message("ORM^O01", "ORC|NW|1"), "AE", "no PID"),
    ]:
        assert cause in parsed(tell(node, text, expected)).msa.msa_3.value
    assert node.rows(ClinicalRecord.id) == []


def test_nothing_is_acknowledged_while_the_database_is_away(node, monkeypatch):
    def fail(*_):
        raise OperationalError(None, None, TimeoutError("database is locked"))

    text = oru(LSIL)
    with monkeypatch.context() as patch:
        patch.setattr("sqlalchemy.engine.default.DefaultDialect.do_commit", fail)
        assert "Send it again" in tell(node, text, "AR")
    node.ledger.engine.dispose()
    assert node.rows(ClinicalRecord.id) == []
    tell(node, text)
    assert len(node.rows(ClinicalRecord.id)) == 1


def test_delimiters_escapes_and_character_sets(node, caplog):
    def stored(text, encoding="utf-8"):
        tell(node, text, encoding=encoding)
        return node.rows(Order.indication)[0][0]

    other = orm(r"^a\F\b\S\c").translate(str.maketrans("|^~\\&", "#$*@!"))
    assert stored(other) == "a#b$c"
    assert stored(orm(r"^\XC3\\XA4\ \Zx\ C:\temp\.sp999999999\x")) == "ä \\Zx\\ C:\\temp x"
    assert stored(orm("^Колит", charset="8859/5"), "iso8859-5") == "Колит"
    assert stored(orm("^許功蓋", charset="BIG-5"), "big5") == "許功蓋"  # Their second bytes are backslashes.
    assert "OBR-31 is not in the character set" in tell(node, orm("^Müll"), "AE", "latin-1")
    tell(node, oru(LSIL, "NTE|1||Müll"), encoding="latin-1")
    assert "temp" not in caplog.text


def test_a_message_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        reference = weakref.ref(read(oru(LSIL).encode()))
        assert reference() is None
    finally:
        gc.enable()


def test_written_text_stays_text():
    writer = standard()
    text = "a|b^c~d\\e&f ü\nOBX|1\x1c\x0b"
    written = "MSH|^~\\&|\r" + writer.segment("NTE", {3: writer.field(text)})
    [note] = read(written.encode()).segments[1:]
    assert note.lines(3) == ["a|b^c~d\\e&f ü", "OBX|1"]


@pytest.mark.slow
def test_serve_listens_for_its_destination(tmp_path):
    port = free_port()
    options = [
        "--hl7-port",
        port,
        "--port",
        free_port(),
        "--http-port",
        free_port(),
        "--data-dir",
        tmp_path / "node",
    ]
    with background(
        BIN / "scopenode",
        "serve",
        "--destination",
        f"PACS@127.0.0.1:{free_port()}",
        *options,
        log=tmp_path / "log",
    ):
        wait_for_port(port)
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(framed(oru(LSIL)))
            assert code(connection) == "AA"
