"""A retraction stops what has not left, and tells exactly those who have any of it."""

import pytest

from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import AuditEvent, Delivery
from dicom_node.network.clients.base import NotTakenError, UnavailableError
from tests.support.assessments import errors_in
from tests.support.stepped import small_study
from tests.support.studies import cited, encoded, report_text

WITHDRAWAL = ["AI overlay v2 (WITHDRAWAL)", "AI report v2 (WITHDRAWAL)"]


def once(step):
    steps = [step]
    return lambda _: steps.pop()() if steps else None


def test_a_retraction_during_the_first_c_store_stops_the_rest(node, pacs, command):
    pacs.on_store = once(lambda: command("retract", 1, "--reason", "Wrong") and None)
    node.run(small_study())
    assert pacs.descriptions == ["AI evidence, image 1, v1", *WITHDRAWAL]
    assert node.state() == "retracted"


def test_nobody_is_told_if_that_first_c_store_is_then_refused(node, pacs, command):
    pacs.on_store = once(lambda: command("retract", 1, "--reason", "Wrong") and Refusal("no"))
    node.run(small_study())
    assert (pacs.received, node.state()) == ([], "retracted")


def test_a_retraction_straight_after_a_resend_tells_the_pacs(node, pacs, command):
    node.run(small_study())
    pacs.received.clear()
    command("resend", 1)
    assert "To be told: PACS" in command("retract", 1, "--reason", "Wrong")
    node.run()
    assert pacs.descriptions == WITHDRAWAL


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("answer", "is_told"),
    [
        ("it is down", False),
        (Refusal("status 0x0110", final=True), False),
        (NotTakenError("it is out of resources"), False),
        (UnavailableError("it did not answer a C-STORE"), True),
    ],
    ids=str,
)
def test_only_a_pacs_that_may_have_a_result_is_told(node, pacs, command, answer, is_told):
    pacs.is_up = answer != "it is down"
    pacs.on_store = lambda _: fail(answer) if isinstance(answer, Exception) else answer
    node.run(small_study())
    command("retract", 1, "--reason", "Wrong")
    pacs.is_up, pacs.on_store = True, None

    node.run()

    assert (pacs.descriptions, node.state()) == (WITHDRAWAL * is_told, "retracted")
    assert {state for (state,) in node.rows(Delivery.state)} == (
        {"cancelled", "delivered"} if is_told else set()
    )


def test_a_rejection_note_cites_only_what_the_pacs_got(node, pacs, command):
    pacs.options["iocm"] = True
    node.start(pacs)
    pacs.on_store = lambda result: Refusal("no", final=True) if result.Modality == "SEG" else None
    node.run(small_study())
    held = {each.SOPInstanceUID for each in pacs.received}
    command("retract", 1, "--reason", "Wrong")
    node.run()
    assert (pacs.received[-1].Modality, cited(pacs.received[-1]), len(held)) == ("KO", held, 2)


def test_a_retraction_can_send_nothing_or_stop_its_own_notices(node, pacs, command):
    node.run([*small_study(), *small_study()])
    pacs.received.clear()
    assert "Nothing is sent" in command("retract", 1, "--reason", "Deleted there", "--send-nothing")
    command("retract", 2, "--reason", "Wrong")
    command("retract", 2, "--reason", "Deleted there", "--send-nothing")
    node.run()
    assert (pacs.received, node.state(1), node.state(2)) == ([], "retracted", "retracted")
    assert "no report left" in command("retract", 1, "--reason", "Again", fails=True)


def test_a_purged_study_can_still_be_retracted_under_its_own_patient(node, pacs, command):
    node.run(small_study())
    node.pass_days(31)
    assert node.files() == []
    command("retract", 1, "--reason", "Wrong")
    node.pass_days(31)  # Its notices have yet to leave.
    node.run()
    assert (pacs.descriptions[-2:], pacs.received[-1].PatientName) == (WITHDRAWAL, "Quux^Zebedee")
    node.pass_days(31)
    assert node.files() == []


@pytest.mark.parametrize(
    ("character_set", "name", "reason", "written_in"),
    [
        ("", "Quux^Zebedee", "größe", "ISO_IR 192"),
        ("", "Quux^Zebedee", "患者", "ISO_IR 192"),
        ("ISO_IR 100", "Müller^Zoë", "größe", "ISO_IR 100"),
        ("ISO_IR 100", "Müller^Zoë", "患者", "ISO_IR 192"),
        ("ISO_IR 192", "山田^太郎", "größe", "ISO_IR 192"),
        ("GB18030", "王^小东", "患者", "GB18030"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "größe", "ISO_IR 192"),
    ],
)
@pytest.mark.parametrize("iocm", [False, True])
def test_a_reason_in_any_script_reaches_the_pacs_and_the_audit_trail(
    node, pacs, command, tmp_path, character_set, name, reason, written_in, iocm
):
    pacs.options["iocm"] = iocm
    node.start(pacs)
    node.run(small_study(1, SpecificCharacterSet=character_set, PatientName=name))
    command("retract", 1, "--reason", reason)
    node.run()

    notice = pacs.received[-1]
    assert errors_in([encoded(notice)], tmp_path) == set()
    assert reason in report_text(notice)
    assert (notice.SpecificCharacterSet, notice.PatientName) == (written_in, name)
    assert f'reason="{reason}"' in command("audit", "show", 1)
    assert reason in command("status")
    assert not any(reason in detail or "\\u" in detail for (detail,) in node.rows(AuditEvent.detail))


def test_the_reason_is_transliterated_where_the_patients_bytes_cannot_be_decoded(node, pacs, command):
    name = "Иванов".encode("cp1251")
    node.run(small_study(1, PatientName=name))
    command("retract", 1, "--reason", "größe")
    node.run()
    assert pacs.received[-1].get_item("PatientName").value == name
    assert "WITHDRAWN: grosse." in report_text(pacs.received[-1])
