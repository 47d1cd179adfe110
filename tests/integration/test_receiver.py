"""The upper layer protocol, with a scripted peer on a real socket."""

import socket
import struct
import threading
from contextlib import contextmanager
from io import BytesIO
from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import jpegxl_encode, jpegxl_encode_jpeg
from pydicom import uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.dsutils import create_file_meta, decode, encode, encode_file_meta
from sqlalchemy import select

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION
from dicom_node.imaging import frames
from dicom_node.imaging.headers import dataset
from dicom_node.imaging.image_file import JPEG_XL, JPEG_XL_LOSSLESS, JPEG_XL_RECOMPRESSION
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent, Image
from dicom_node.network import commitment
from dicom_node.network.clients.association import application_entity, associated
from dicom_node.network.clients.dimse import FIND, VERIFICATION
from dicom_node.network.ingest import Ingest
from dicom_node.network.scp import server
from dicom_node.network.scp.negotiation import negotiate
from dicom_node.network.scp.reader import MessageReader
from dicom_node.periodic import PeriodicTask
from dicom_node.server.receivers import Receivers
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination
from tests.support.encodings import RGB, compressed, error, jpeg, nested
from tests.support.programs import free_port, wait_for
from tests.support.studies import associate, send, study

ACCEPT, DATA, ABORT = 2, 4, 7
COMMAND, LAST = 1, 2


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    senders = [{"ae_title": "PACS", "host": "127.0.0.1"}]
    options = Settings(
        data_dir=tmp_path_factory.mktemp("node"), port=free_port(), senders=senders, receivers=1
    )
    ledger = Ledger(options, create=True)
    receivers = Receivers(options)
    [process] = receivers.processes
    running = server.Receiver(Ingest(options, ledger, ledger.open_spool()), receivers.read)
    running.start()
    with PeriodicTask("Receiver process", process.keep_running, every=0.1).running(threading.Event()):
        wait_for(lambda: process.child and process.child.heard_at)
        yield running
        running.stop()
    receivers.stop()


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
    path = node.settings.spool / newest(node, Image).path
    meta = create_file_meta(
        sop_class_uid=image.SOPClassUID,
        sop_instance_uid=image.SOPInstanceUID,
        transfer_syntax=image.file_meta.TransferSyntaxUID,
        implementation_uid=IMPLEMENTATION_UID,
        implementation_version=IMPLEMENTATION_VERSION,
    )
    assert path.read_bytes() == bytes(128) + b"DICM" + encode_file_meta(meta) + content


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
def test_a_connection_that_starts_wrongly_is_aborted(node, caplog, sent, cause):
    with connected(node, sent) as stream:
        assert next_pdu(stream)[0] == ABORT
        assert stream.read() == b""
    assert cause in caplog.text


def association_item(kind, *values):
    value = b"".join(each if isinstance(each, bytes) else each.encode() for each in values)
    return struct.pack(">BxH", kind, len(value)) + value


def association_pdu(kind, context, calling=b"PACS", extra=b""):
    """An A-ASSOCIATE-RQ or -AC as a careless peer writes it: padded with NUL, and with unknown items."""
    unknown = association_item(0x7F, "what")
    titles = b"SCOPENODE".ljust(16, b"\0") + calling.ljust(16, b"\0")
    maximum = association_item(0x51, (32).to_bytes(4))
    names = association_item(0x52, "1.2.3\0") + association_item(0x55, "A VERY LONG VERSION NAME\0\0")
    return pdu(
        kind,
        b"\0\1\0\0" + titles + bytes(32),
        association_item(0x10, "1.2.840.10008.3.1.1.1\0"),
        unknown,
        association_item(0x20 if kind == 1 else 0x21, context, unknown),
        association_item(0x50, maximum, unknown, names),
        extra,
    )


def proposal(sop_class, *syntaxes, context_id=1):
    names = [association_item(0x30, sop_class + "\0"), *(association_item(0x40, each) for each in syntaxes)]
    return b"".join([bytes([context_id, 0, 0, 0]), *names])


ECHO = proposal(VERIFICATION, uid.ImplicitVRLittleEndian)


def test_a_caller_may_pad_with_nul_and_send_unknown_items(node):
    echo = pdu(DATA, item(COMMAND | LAST, command(0x30, False)))
    with connected(node, association_pdu(1, ECHO) + echo) as stream:
        assert next_pdu(stream)[0] == ACCEPT
        assert response(stream).Status == 0


def test_a_pacs_may_pad_with_nul_and_send_unknown_items():
    accepted = bytes([1, 0, 0, 0]) + association_item(0x40, uid.ImplicitVRLittleEndian + "\0")

    def accept_and_release(listener):
        with listener.accept()[0] as connection, connection.makefile("rwb") as stream:
            for answer in association_pdu(ACCEPT, accepted), pdu(6, bytes(4)):
                next_pdu(stream)
                stream.write(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_and_release, args=[listener], daemon=True).start()
        peer = Destination(ae_title="PACS", host="127.0.0.1", port=listener.getsockname()[1])
        with associated(Settings(), peer, [build_context(VERIFICATION)]) as association:
            assert [each.abstract_syntax for each in association.accepted_contexts] == [VERIFICATION]


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        (association_pdu(1, ECHO, calling=b""), "Calling AE Title"),
        (association_pdu(1, ECHO, calling=b"P\xc4CS"), "Calling AE Title"),
        (association_pdu(1, proposal(VERIFICATION)), "has no Transfer Syntax"),
        (association_pdu(1, proposal("1" * 65, "1.2")), "Abstract Syntax"),
        (association_pdu(1, proposal(VERIFICATION, "1.2", context_id=2)), "Presentation Context ID"),
        (association_pdu(1, ECHO, extra=b"\x50\0\1\0"), "0x50 does not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_request_is_aborted_and_its_field_is_named(node, caplog, sent, field):
    with connected(node, sent) as stream:
        assert next_pdu(stream)[0] == ABORT
    assert field in caplog.text


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [(["1.3.46.670589.33.1.4.1", uid.ExplicitVRLittleEndian], 1), (["1.3.46.670589.33.1.4.1", "1.2.3"], 0)],
)
def test_a_syntax_that_can_be_decoded_is_preferred(offered, chosen):
    request = association_pdu(1, proposal(uid.VLEndoscopicImageStorage, *offered))
    assert negotiate(request).syntaxes == {1: offered[chosen]}


def test_a_caller_may_be_silent_between_images_for_as_long_as_the_setting_says(
    node, request_pdu, monkeypatch
):
    assert Settings().idle_timeout > 20 * 60
    monkeypatch.setattr(node, "read", MessageReader.messages)  # The next change reaches no other process.
    monkeypatch.setattr("dicom_node.network.scp.reader.IDLE_SECONDS", 0.3)
    with connected(node, request_pdu) as between, connected(node, request_pdu + HALF_AN_IMAGE) as within:
        assert [next_pdu(each)[0] for each in (between, within, within)] == [ACCEPT, ACCEPT, ABORT]
        between.write(pdu(DATA, item(COMMAND | LAST, command(0x30, False))))
        assert response(between).Status == 0

    monkeypatch.setattr(node, "settings", node.settings.model_copy(update={"idle_timeout": 0.01}))
    with connected(node, request_pdu) as stream:
        assert [next_pdu(stream)[0] for _ in range(2)] == [ACCEPT, ABORT]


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
