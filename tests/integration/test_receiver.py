"""The upper layer protocol, with a scripted peer on a real socket."""

import socket
import struct
from contextlib import contextmanager
from io import BytesIO
from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import jpegxl_encode, jpegxl_encode_jpeg
from pydicom import dcmread, uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.dsutils import decode, encode
from sqlalchemy import select

from dicom_node.imaging import frames
from dicom_node.imaging.headers import dataset
from dicom_node.imaging.image_file import JPEG_XL, JPEG_XL_LOSSLESS, JPEG_XL_RECOMPRESSION
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent, Image
from dicom_node.network import commitment
from dicom_node.network.clients.association import application_entity
from dicom_node.network.clients.dimse import FIND, VERIFICATION
from dicom_node.network.ingest import Ingest
from dicom_node.network.scp import server
from dicom_node.settings import Settings
from tests.support.encodings import RGB, compressed, error, jpeg, nested
from tests.support.programs import free_port, wait_for
from tests.support.studies import associate, send, study

ACCEPT, DATA, ABORT = 2, 4, 7
COMMAND, LAST = 1, 2


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    senders = [{"ae_title": "PACS", "host": "127.0.0.1"}]
    options = Settings(data_dir=tmp_path_factory.mktemp("node"), port=free_port(), senders=senders)
    ledger = Ledger(options, create=True)
    running = server.Receiver(Ingest(options, ledger, ledger.open_spool()))
    running.start()
    yield running
    running.stop()


@pytest.fixture(scope="module")
def image():
    return study(positives=[True])[0]


@pytest.fixture(scope="module")
def request_pdu(node, image):
    """As pynetdicom writes it, with one context, for the image. It takes PDUs of 32 bytes."""
    sent, contexts = [], [build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)]
    handlers = [(evt.EVT_DATA_SENT, lambda event: sent.append(event.data))]
    entity = application_entity("PACS")
    entity.associate(*node.server_address, contexts, "SCOPENODE", 32, evt_handlers=handlers).release()
    return sent[0]


@contextmanager
def connected(node, first):
    with (
        socket.create_connection(node.server_address, 10) as connection,
        connection.makefile("rwb") as stream,
    ):
        stream.write(first)
        yield stream


def pdu(kind, *items):
    return struct.pack(">BxI", kind, len(body := b"".join(items))) + body


def item(control, content, context=1):
    return struct.pack(">IBB", len(content) + 2, context, control) + content


def command(field=1, with_data=True, **more):
    elements = dataset(CommandField=field, MessageID=7, CommandDataSetType=0 if with_data else 0x101, **more)
    return encode(elements, True, True)


def next_pdu(stream):
    stream.flush()
    kind, length = struct.unpack(">BxI", stream.read(6))
    return kind, stream.read(length)


def response(stream):
    content, control = b"", 0
    while not control & LAST:
        kind, body = next_pdu(stream)
        assert (kind, len(body) <= 32) == (DATA, True)
        content, control = content + body[6:], body[5]
    answer = decode(BytesIO(content), True, True)
    assert (answer.CommandGroupLength, answer.MessageIDBeingRespondedTo) == (len(content) - 12, 7)
    return answer


def newest(node, table):
    with node.ingest.ledger.read() as session:
        return session.scalar(select(table).order_by(table.id.desc()))


@settings(max_examples=20)
@given(sizes=st.lists(st.integers(20, 200) | st.integers(20, 99_000), min_size=1), per_pdu=st.integers(1, 5))
def test_an_image_is_stored_as_it_came_however_it_is_cut_up(node, request_pdu, image, sizes, per_pdu):
    image.SOPInstanceUID, items, sizes = uid.generate_uid(), [], cycle(sizes)
    uids = {"AffectedSOPClassUID": image.SOPClassUID, "AffectedSOPInstanceUID": image.SOPInstanceUID}
    for kind, content in (COMMAND, command(**uids)), (0, encode(image, False, True)):
        rest = BytesIO(content)
        while piece := rest.read(next(sizes)):
            items.append(item(kind, piece))
        items.append(item(kind | LAST, b""))

    with connected(node, request_pdu) as stream:
        assert next_pdu(stream)[0] == ACCEPT
        stream.writelines(
            pdu(DATA, *items[start : start + per_pdu]) for start in range(0, len(items), per_pdu)
        )
        answer = response(stream)

    assert (answer.CommandField, answer.Status) == (0x8001, 0)
    assert {keyword: answer[keyword].value for keyword in uids} == uids
    assert (path := node.settings.spool / newest(node, Image).path).read_bytes().endswith(content)
    assert dcmread(path).file_meta.MediaStorageSOPInstanceUID == image.SOPInstanceUID


def store(node, request_pdu, content):
    """Send these bytes as an image's data set, and return the response."""
    with connected(node, request_pdu) as stream:
        assert next_pdu(stream)[0] == ACCEPT
        stream.write(pdu(DATA, item(COMMAND | LAST, command()), item(LAST, content)))
        return response(stream)


def test_the_negotiated_syntax_overrides_one_that_the_data_set_repeats(node, request_pdu):
    stale = encode(dataset(TransferSyntaxUID=uid.DeflatedExplicitVRLittleEndian), False, True)
    [image] = study(positives=[True])
    assert store(node, request_pdu, stale + encode(image, False, True)).Status == 0
    pixels = frames.decode(node.settings.spool / newest(node, Image).path)
    assert pixels.shape == (image.Rows, image.Columns, 3)


def test_deeply_nested_sequences_are_refused_with_the_cause(node, request_pdu):
    [image] = study(positives=[True])
    content = encode(image[:0x00400555], False, True) + nested(193, defined=False)
    answer = store(node, request_pdu, content)
    assert (answer.Status, answer.ErrorComment) == (0xC000, "header has sequences nested more than 32 deep")


@pytest.mark.parametrize("syntax", [JPEG_XL_LOSSLESS, JPEG_XL_RECOMPRESSION, JPEG_XL])
def test_jpeg_xl_is_negotiated_and_decoded(node, syntax):
    is_recompressed = syntax == JPEG_XL_RECOMPRESSION
    content = jpegxl_encode_jpeg(jpeg()) if is_recompressed else jpegxl_encode(RGB, lossless=True)
    image = compressed([content], syntax, "YBR_FULL_422" if is_recompressed else "RGB")
    assert send(node.server_address[1], [image]) == [0]
    assert error(node.settings.spool / newest(node, Image).path) <= (2.5 if is_recompressed else 0)


HALF_AN_IMAGE = pdu(DATA, item(COMMAND | LAST, command()), item(0, bytes(100)))


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (pdu(DATA, item(LAST, b"12")), "out of order"),
        (HALF_AN_IMAGE * 2, "out of order"),
        (HALF_AN_IMAGE + pdu(DATA, item(LAST, b"12", context=3)), "was not accepted"),
        (HALF_AN_IMAGE + pdu(DATA, item(LAST, b"12")[:-1]), "does not fit"),
        (HALF_AN_IMAGE + pdu(ACCEPT), "of type 2"),
        (HALF_AN_IMAGE + struct.pack(">BxI", DATA, 1 << 30), "1,073,741,824 bytes"),
        (pdu(DATA, item(COMMAND, bytes(70_000))), "command is too long"),
        (pdu(DATA, item(COMMAND | LAST, b"no command")), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_breach_of_the_protocol_is_named_and_leaves_no_file(node, request_pdu, caplog, sent, cause):
    wait_for(lambda: not node.associations)
    with connected(node, request_pdu + sent) as stream:
        assert [next_pdu(stream)[0] for _ in range(2)] == [ACCEPT, ABORT]
        assert stream.read() == b""
    assert cause in caplog.text
    assert newest(node, AuditEvent).action == "association.aborted"
    assert not list((node.settings.spool / "incoming").iterdir())


@pytest.mark.parametrize(("sent", "cause"), [(pdu(DATA), "does not ask"), (pdu(1, b"short"), "malformed")])
def test_a_connection_that_starts_wrongly_is_closed(node, caplog, sent, cause):
    with connected(node, sent) as stream:
        stream.flush()
        assert stream.read() == b""
    assert cause in caplog.text


@pytest.mark.parametrize(("field", "status"), [(0x30, 0), (0x20, 0x0211), (0x100, 0x0211), (1, 0xC000)])
def test_each_request_gets_a_status(node, request_pdu, field, status):
    """C-ECHO, C-FIND, a commitment report from a mere sender, and a C-STORE of nothing."""
    with connected(node, request_pdu + pdu(DATA, item(COMMAND | LAST, command(field, False)))) as stream:
        next_pdu(stream)
        assert response(stream).Status == status


def test_queries_are_declined_and_a_commitment_report_gets_its_role(node):
    classes = [FIND, VERIFICATION, commitment.PUSH_MODEL, uid.CTImageStorage]
    roles = [build_role(commitment.PUSH_MODEL, scp_role=True)]
    association = application_entity("PACS").associate(
        *node.server_address, list(map(build_context, classes)), "SCOPENODE", ext_neg=roles
    )
    association.release()
    agreed = [(each.abstract_syntax, each.as_scp) for each in association.accepted_contexts]
    assert agreed == list(zip(classes[1:], [False, True, False], strict=True))


def test_a_caller_past_the_limit_is_told_to_try_again(node, image, monkeypatch):
    monkeypatch.setattr(server, "MAX_ASSOCIATIONS", 1)
    wait_for(lambda: not node.associations)
    first, second = (associate(node.settings.port, [image]) for _ in range(2))
    first.release()
    assert (first.is_released, second.acceptor.primitive.result_str) == (True, "Rejected Transient")


def test_pynetdicoms_loop_cannot_take_a_response_from_the_request_that_waits_for_it(node, image):
    association = associate(node.settings.port, [image])
    send = association.dimse.send_msg

    def send_and_let_the_loop_look(*message):
        send(*message)
        wait_for(lambda: association.dimse.peek_msg()[1])
        assert association.dimse.get_msg(block=False) == (None, None)

    association.dimse.send_msg = send_and_let_the_loop_look
    assert association.send_c_store(image).Status == 0
    association.release()
