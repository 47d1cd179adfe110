"""The room view shows the patient who is in the room, and only what the report would stand behind."""

from contextlib import ExitStack
from datetime import datetime, timedelta
from io import BytesIO
from itertools import islice

import httpx
import PIL.Image
import pytest
from playwright.sync_api import expect
from sqlalchemy import select, update

from dicom_node.console.room import screen, watcher
from dicom_node.ledger import accounts, heartbeats
from dicom_node.ledger.studies import actions, erasure, retraction
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.studies.rooms import Capture, CurrentStudy, ReceivedImage, Room
from dicom_node.ledger.tables import Credential, now
from dicom_node.network.ingest import IncomingObject
from tests.support.consoles import Console, page_at, room_screens
from tests.support.programs import free_port
from tests.support.stepped import OTHER_PATIENT, PATIENT, Pacs, SteppedNode, changed, small_study
from tests.support.studies import encoded
from training.demo import studies as demo_studies
from training.demo.command import BUNDLES
from workers.analyst import Analyst

ROOM = Room("PACS", "ROOM1")
FIRST = "Quux, Zebedee"
SECOND = "Xyzzy, Yolanda"
MARKUP = "<b>Bold</b>"


def stills(size=1, minutes_ago=0, **attributes):
    """A study of ROOM, whose stills were taken a second apart."""
    images = small_study(size, **{"StationName": ROOM.device} | attributes)
    for number, image in enumerate(images):
        taken = datetime.now().astimezone() - timedelta(minutes=minutes_ago) + timedelta(seconds=number)
        image.AcquisitionDateTime = f"{taken:%Y%m%d%H%M%S.%f}"
    return images


def assess(node):
    """Let the worker assess what has arrived, and leave the studies open."""
    with node.ledger.write() as session:
        heartbeats.beat(session, "test", {node.analyst.pipeline: "test"})
    while node.worker.work(node.analyst.pipeline):
        pass


def until(screens, condition):
    return next(filter(condition, islice(screens, 10)))


def statuses(shown):
    return [still["status"] for still in shown["study"]["stills"]]


def patient(shown):
    return shown["study"] and shown["study"]["patient_name"]


def let_time_pass(monkeypatch, **duration):
    monkeypatch.setattr(screen, "now", lambda: now() + timedelta(**duration))


@pytest.fixture
def node(tmp_path):
    return SteppedNode(tmp_path, Pacs("PACS"))


@pytest.fixture
def console(node):
    with Console(node.data_dir, destinations=node.settings.destinations) as console:
        yield console


@pytest.fixture
def viewer(console):
    return console.program("viewer")


@pytest.fixture
def look(viewer):
    def look(room=ROOM):
        with room_screens(viewer, room) as screens:
            return next(screens)

    return look


def test_each_step_of_a_still_is_pushed_and_its_study_is_audited_once(node, console, viewer, monkeypatch):
    monkeypatch.setattr(watcher, "HEARTBEAT_SECONDS", 3600)
    first, second = stills(2, StudyDate="20240315", StudyTime="093000")
    node.receive([first])
    with room_screens(viewer, ROOM) as screens:
        shown = next(screens)
        heading = [shown["study"][name] for name in ("patient_name", "patient_id", "born", "examined")]
        assert heading == [FIRST, "ID-778899", "1970-01-31", "2024-03-15 09:30"]
        assert (statuses(shown), shown["warnings"]) == (["analysing"], [screen.WORKER_DOWN])

        assess(node)
        shown = until(screens, lambda each: statuses(each) == ["provisional"])
        assert (shown["warnings"], shown["study"]["validated"], shown["study"]["summary"]) == (
            [],
            False,
            None,
        )
        overlay = shown["study"]["stills"][0]["overlay"]
        assert PIL.Image.open(BytesIO(viewer.get(overlay).content)).size == (1500, 1200)

        node.analyse()
        assert until(screens, lambda each: statuses(each) == ["reported"])["study"]["summary"] == "Images: 1."
        node.receive([second])
        assert not until(screens, lambda each: statuses(each) == ["analysing", "reported"])["study"][
            "summary"
        ]

        node.receive(stills(**OTHER_PATIENT))
        assert statuses(until(screens, lambda each: patient(each) == SECOND)) == ["analysing"]
        assert viewer.get(overlay).status_code == 404
        erasure.erase(node.ledger, node.spool, OTHER_PATIENT["PatientID"], None, "A test", "test")
        assert until(screens, lambda each: patient(each) != SECOND)["study"] is None
    viewed = [event["study_uid"] for event in console.events("study.viewed")]
    assert len(viewed) == len(set(viewed)) == 2


def test_nothing_older_takes_over_the_screen(node, look):
    earlier, late = stills(2, minutes_ago=3)
    node.run([earlier])
    node.receive(stills(**OTHER_PATIENT))
    assess(node)
    node.receive([earlier])
    node.act(actions.retry)
    pulled = IncomingObject(node.ingest)
    pulled.write(encoded(stills()[0]))
    assert pulled.finish(Origin("PACS", "PACS@127.0.0.1", bulk=True)).status == 0
    assert (patient(look()), look()["warnings"]) == (SECOND, [])

    undated = stills(StudyDate="20200101", StudyTime="")
    del undated[0].AcquisitionDateTime
    for images in [late], stills(minutes_ago=2), undated:
        node.receive(images)
        assert (patient(look()), look()["warnings"]) == (SECOND, [screen.INTERLEAVED])


def test_an_old_study_is_not_shown_in_an_empty_room(node, look):
    node.receive(stills(minutes_ago=24 * 60))
    assert look()["study"] is None
    assert "earlier date" in look()["message"]


def test_rooms_behind_one_pacs_stay_apart_or_say_that_they_may_not(node, viewer, look):
    own, foreign = stills(2)
    node.receive([own, *changed([foreign], StationName="ROOM3")])
    node.receive(stills(StationName="ROOM2", **OTHER_PATIENT))
    node.receive(stills(**OTHER_PATIENT), "SCOPE")
    node.receive(stills(StationName=""))
    assess(node)
    listed = [(room["origin"], room["device"]) for room in viewer.get("/api/rooms").json()]
    assert listed == [("PACS", ""), ROOM, ("PACS", "ROOM2"), ("SCOPE", "ROOM1")]
    assert [patient(look(Room(*each))) for each in listed] == [FIRST, FIRST, SECOND, SECOND]
    assert (statuses(look()), look()["warnings"]) == (["provisional"], [screen.FOREIGN_IMAGES])
    assert "any room" in look(Room("PACS", ""))["warnings"][0]


@pytest.mark.parametrize("fate", ["in conflict", "discarded", "erased"])
def test_a_study_that_goes_leaves_no_patient_on_the_screen(node, look, fate):
    node.run(stills())
    first, second = stills(2, **OTHER_PATIENT)
    node.run([first])
    if fate == "in conflict":
        node.receive(changed([second], **PATIENT))
    elif fate == "discarded":
        node.act(actions.discard, 2, spool=node.spool)
    else:
        erasure.erase(node.ledger, node.spool, OTHER_PATIENT["PatientID"], None, "A test", "test")
    assert look()["study"] is None
    node.receive(stills())
    assert patient(look()) == FIRST


def test_stills_that_the_report_does_not_stand_behind_have_no_findings(node, console, look):
    def reason():
        shown = look()["study"]
        [still] = shown["stills"]
        assert (still["status"], still["overlay"], still["positive"]) == ("not assessed", None, None)
        return still["statement"]

    node.run(stills())
    node.act(retraction.retract, spool=node.spool, reason="A test")
    assert "no current report" in reason()

    node.run(stills())
    console.add_person("clinician")
    rejection = {"version": 1, "reject": True, "comment": "A test"}
    console.log_in("clinician").post("/api/studies/2/sign-off", json=rejection).raise_for_status()
    assert "rejected" in reason()

    node.receive(stills(StudyDescription="", BodyPartExamined=""))
    assert "held" in reason()

    node.receive(stills(ReasonForStudy="Crohn's disease"))
    assess(node)
    assert "Crohn's disease" in reason()


def test_a_colposcopy_withholds_its_first_still_and_shows_the_sites_of_its_report(node, viewer, look):
    bundle = BUNDLES / "colposcopy"
    node.start(Pacs("PACS"), bundles={"colposcopy": bundle})
    node.analyst = Analyst("colposcopy", bundle)
    acetic = changed(demo_studies.colposcopy()[2:3], StationName=ROOM.device)
    node.receive([*acetic, *changed(acetic, SOPInstanceUID="1.2.3", InstanceNumber=9)])
    assess(node)
    assert look()["study"]["sites_may_move"]
    provisional = look()["study"]["stills"]
    assert [still["positive"] for still in provisional] == [True, None]
    assert "may precede the acetic acid" in provisional[1]["statement"]
    assert provisional[1]["overlay"] is None

    with room_screens(viewer, ROOM) as screens:
        next(screens)
        early = viewer.get(provisional[0]["overlay"]).content
        node.analyse()
        reported = until(screens, lambda each: statuses(each) == ["reported"] * 2)["study"]["stills"]
        assert {still["positive"] for still in reported} == {True, None}
        with_sites = next(still["overlay"] for still in reported if still["positive"])
        assert viewer.get(with_sites).content == early
        assert PIL.Image.open(BytesIO(early)).mode == "RGBA"  # An outline alone would have a palette.


def test_a_screen_says_what_is_behind_or_old_and_then_clears(node, look, monkeypatch):
    assess(node)
    node.receive(stills())
    let_time_pass(monkeypatch, seconds=30)
    assert (look()["warnings"], look()["study"]["is_old"]) == ([screen.WORKER_BEHIND], False)
    let_time_pass(monkeypatch, minutes=2)
    assert look()["study"]["is_old"]
    let_time_pass(monkeypatch, minutes=6)
    assert (look()["study"], look()["message"]) == (None, screen.WAITING)


@pytest.mark.parametrize(("captured", "expected"), [(1, 1), (9, 9), (0, 9), (60, 9)])
def test_a_still_that_comes_late_is_as_old_as_its_capture(captured, expected):
    """The second still arrives 9 minutes after the first. The device's clock is two hours ahead."""
    start = now()

    def image(captured, received):
        at = start + timedelta(hours=2, minutes=captured)
        return ReceivedImage(
            None, Capture("", "", None, at, (1, 1), None), start + timedelta(minutes=received)
        )

    current = CurrentStudy(None, [image(0, 0), image(captured, 9)], False, False)
    assert current.last_capture == start + timedelta(minutes=expected)


def test_a_new_picture_prolongs_the_session(node, console):
    node.receive(stills())
    console.add_person("viewer")
    client = console.log_in("viewer")
    soon = now() + timedelta(minutes=5)
    with console.ledger.write() as session:
        session.execute(update(Credential).values(expires_at=soon))
    client.get("/api/images/1/frames/1?size=screen", headers={"Sec-Fetch-Dest": "image"}).raise_for_status()
    assert max(expires_at for (expires_at,) in node.rows(Credential.expires_at)) > soon


def test_a_stream_ends_with_its_login_and_does_not_prolong_it(node, console, monkeypatch):
    monkeypatch.setattr(watcher, "HEARTBEAT_SECONDS", 0)
    node.receive(stills())
    console.add_person("reviewer")
    soon = now() + timedelta(minutes=5)
    ends = [
        (lambda session, account: accounts.set_role(session, account, "viewer", "test"), 200),
        (lambda session, account: accounts.revoke(session, account, "session"), 401),
        (lambda session, _: session.execute(update(Credential).values(expires_at=now())), 401),
        (lambda session, account: accounts.set_origins(session, account, ["ELSEWHERE"], "test"), 404),
    ]
    for end, status in ends:
        client = console.log_in("reviewer")
        with console.ledger.write() as session:
            session.execute(update(Credential).values(expires_at=soon))
        with room_screens(client, ROOM) as screens:
            assert [patient(each) for each in islice(screens, 3)] == [FIRST] * 3
            with console.ledger.write() as session:
                assert set(session.scalars(select(Credential.expires_at))) == {soon}
                end(session, accounts.named(session, "reviewer"))
            assert len(list(islice(screens, 200))) < 200
        assert client.get(f"/rooms/{ROOM.key}").status_code == status
    assert client.get("/api/rooms").json() == []
    assert len(console.events("study.viewed")) == len(ends)


def test_streams_are_limited_and_end_when_the_console_stops(node, monkeypatch, caplog):
    monkeypatch.setattr(watcher, "MAX_STREAMS", 1)
    node.receive(stills())
    with ExitStack() as outlasting, Console(node.data_dir) as console:
        headers = console.program("viewer").headers
        client = outlasting.enter_context(
            httpx.Client(base_url=console.url, headers=headers, trust_env=False)
        )
        with client.stream("GET", f"/api/rooms/{ROOM.key}/events") as response:
            assert response.headers["X-Accel-Buffering"] == "no"
            assert client.get(f"/api/rooms/{ROOM.key}/events").status_code == 429
            console.close()
            response.read()  # This would raise an error if the stream had been cut off.
    assert "ERROR" not in caplog.text


def test_a_room_is_followed_on_postgresql(postgresql_url, tmp_path):
    node = SteppedNode(tmp_path, Pacs("PACS"), database_url=postgresql_url)
    node.run(stills())
    with (
        Console(tmp_path, database_url=postgresql_url) as console,
        room_screens(console.program("viewer"), ROOM) as screens,
    ):
        assert statuses(next(screens)) == ["reported"]
        node.receive(stills(**OTHER_PATIENT))
        assert statuses(until(screens, lambda each: patient(each) == SECOND)) == ["analysing"]


def test_a_browser_follows_one_patient_after_another_and_shows_nobody_when_cut_off(node, browser):
    node.receive(stills(2))
    port = free_port()
    with (
        Console(node.data_dir, port=port) as console,
        page_at(browser, console.add_person("viewer")) as page,
    ):
        page.goto("/rooms")
        page.get_by_role("link", name=ROOM.device).click()
        expect(page.locator("h1")).to_have_text(FIRST, timeout=30_000)
        assess(node)
        page.wait_for_function("() => [...document.images].filter(each => each.naturalWidth).length == 4")
        expect(page.locator("figcaption").first).to_have_text("2 Red Provisional")
        expect(page.get_by_text("Research use")).to_be_visible()

        node.receive(stills(PatientName=MARKUP, PatientID="2"))
        expect(page.locator("h1")).to_have_text(MARKUP, timeout=30_000)
        assert page.locator(".statement").all_inner_texts() == ["Being analysed"]

        console.close()
        expect(page.get_by_text("No connection")).to_be_visible(timeout=30_000)
        assert (page.locator("h1").text_content(), page.locator("img").count()) == ("", 0)
        with Console(node.data_dir, port=port) as again:
            expect(page.locator("h1")).to_have_text(MARKUP, timeout=30_000)
            with again.ledger.write() as session:
                accounts.revoke(session, accounts.named(session, "viewer"), "session")
            page.wait_for_url(f"/login?next=%2Frooms%2F{ROOM.key}")
