import html
import time
from datetime import datetime
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dicom_node.console.auth import access
from dicom_node.ledger.studies import findings, retention
from dicom_node.ledger.tables import Study
from dicom_node.results.heading import person_name
from tests.support import servers
from tests.support.consoles import MARKUP, Console
from tests.support.programs import free_port


def test_the_worklist_finds_studies_as_people_type_them(console):
    client, numbers = console.program("viewer"), console.studies

    def found(**search):
        listed = {study["id"] for study in client.get("/api/studies", params=search).json()["studies"]}
        return {name for name, number in numbers.items() if number in listed}

    uid = client.get(f"/api/studies/{numbers['colposcopy']}").json()["study_uid"]
    for typed in "müller", "Muller", "mu\u0308ller", "M\u2019uller", "Müller, test", "MÜLLER^TEST", " p-100 ":
        assert found(q=typed) == {"colonoscopy"}
    assert found(q="a7 cervix") == found(q=uid) == found(pipeline="colposcopy") == {"colposcopy"}
    assert found(q="%") == found(state="attention") == found(state="held") == {"held"}
    assert found(state="done") == found(state="kept") == {"colonoscopy", "colposcopy"}
    assert found(q="_") == found(q="' OR 1=1 --") == set()
    assert found(examined="2024-03-15") == found(examined="2024-03-01..2024-03-31") == {"colonoscopy"}
    matches = client.get("/api/studies?q=muller&state=attention").json()["matches"]
    assert matches == {"all": 1, "attention": 0, "in progress": 0, "done": 1, "unsigned": 1}
    assert found(device="Generated ROOM1") == {"colonoscopy"}
    first = client.get("/api/studies?limit=2").json()
    assert first["counts"] == {"held": 1, "kept": 2}
    assert found(before=first["next"]) == {"colonoscopy"}
    for bad in (
        "limit=0",
        "before=99999999999999999999",
        "state=lost",
        "q=%00",
        "accession_number=A7",
        "q=a&q=b",
    ):
        assert client.get(f"/api/studies?{bad}").status_code == 422
    assert client.get("/api/studies/99").json() == {"detail": "There is no study 99."}


def test_a_study_shows_what_its_report_says_and_never_calls_a_gap_normal(console):
    study = console.program("viewer").get(f"/api/studies/{console.studies['colonoscopy']}").json()
    assert study["summary"].startswith("Active inflammation seen")
    assert study["summary"].endswith("Not assessed: 1 of 5 images.")
    assert [frame["positive"] for frame in study["frames"]] == [False, False, True, True, None]
    assert study["frames"][-1]["statement"].startswith("Not assessed: ")
    assert study["particulars"]["model"] == "uc-reference 2"
    assert study["particulars"]["examined"] == "2024-03-15"
    assert study["received_at"].endswith("Z")
    assert not study["validated"]


def test_overlays_lie_where_the_model_put_them(console):
    client, number = console.program("viewer"), console.studies["colposcopy"]
    with console.ledger.read() as session:
        frame = findings.frames(session, session.get(Study, number))[1]
    picture, outline, sites = (
        Image.open(BytesIO(client.get(f"/api/images/{frame.image.id}/frames/1{layer}").content))
        for layer in ["", "/outline", "/sites"]
    )
    assert outline.width / outline.height == pytest.approx(picture.width / picture.height, 0.01)
    region = Image.fromarray(frame.finding.region.mask(outline.height, outline.width))
    assert np.allclose(outline.convert("RGBA").getbbox(), region.getbbox(), atol=4)
    site = frame.finding.sites[0]
    assert sites.getpixel((site.x * sites.width, (site.y + site.radius) * sites.height - 2))[3] == 255
    assert client.get(f"/api/images/{frame.image.id}/frames/2").status_code == 422


def test_each_view_of_a_patient_is_audited_without_names(console):
    client, number = console.program("viewer"), console.studies["colonoscopy"]
    for _ in range(2):
        client.get("/?q=müller")
        study = client.get(f"/api/studies/{number}").json()
    console.program("reviewer").get(f"/api/images/{study['frames'][0]['image_id']}/frames/1")
    row = {"actor": "account viewer-program", "study_uid": study["study_uid"], "address": "127.0.0.1"}
    assert console.events("study.listed") == [row]
    assert console.events("study.viewed") == [row, row, row | {"actor": "account reviewer-program"}]
    trail = client.get(f"/api/studies/{number}/audit").text
    assert "image.stored" in trail
    assert "ller" not in trail.lower().replace("caller", "")


def test_text_from_headers_stays_text(console):
    client, number = console.program("administrator"), console.studies["held"]
    for path in f"/?q={MARKUP[:8]}", f"/?device={MARKUP}", f"/studies/{number}", f"/studies/{number}/audit":
        page = client.get(path).text
        assert "&lt;img src" in page
        assert "<img src=x" not in page


@pytest.mark.parametrize(
    ("name", "shown"),
    [("A^B^C^^", "A, B C"), ("Yamada^Tarou=山田^太郎", "Yamada, Tarou = 山田, 太郎"), ("^^", "No name")],
)
def test_names_read_as_people_write_them(name, shown):
    assert person_name(name) == shown


def test_an_administrator_routes_retries_and_resends(console):
    client = console.program("administrator")
    held, kept, other = (
        f"/api/studies/{console.studies[name]}" for name in ["held", "colonoscopy", "colposcopy"]
    )
    assert "is held" in client.post(f"{held}/retry").json()["detail"]
    assert "Only a held" in client.post(f"{kept}/route", json={"pipeline": "uc"}).text
    client.post(f"{held}/route", json={"pipeline": "uc"}).raise_for_status()
    client.post(f"{kept}/resend").raise_for_status()
    client.post(f"{other}/retry").raise_for_status()
    assert [client.get(each).json()["state"] for each in (held, kept, other)] == [
        "receiving",
        "reported",
        "receiving",
    ]
    assert [queue["waiting"] for queue in client.get("/api/health").json()["queues"]] == [1, 1]
    for action in "study.routed", "study.resent", "study.retried":
        assert console.events(action)[-1]["actor"] == "account administrator-program"


def test_a_purged_study_keeps_its_page_and_a_reviewed_one_its_images(console):
    client, numbers = console.program("reviewer"), console.studies
    frames = {name: client.get(f"/api/studies/{number}").json()["frames"] for name, number in numbers.items()}
    verdict = {"frames": [{"image_id": frames["colposcopy"][0]["image_id"]}], "labels": {"stain": "saline"}}
    client.post(f"/api/studies/{numbers['colposcopy']}/reviews", json=verdict).raise_for_status()
    at_once = console.settings.model_copy(update={"expire_after_days": 0})
    retention.purge(console.ledger, console.ledger.open_spool(), at_once)

    statuses = [
        client.get(f"/api/images/{each[0]['image_id']}/frames/1").status_code for each in frames.values()
    ]
    assert statuses == [410, 200, 410]
    assert "no longer has them" in client.get(f"/studies/{numbers['colonoscopy']}").text
    assert client.get("/api/review").json() == []


def test_the_viewer_link_and_the_test_of_a_peer(console, tmp_path):
    pacs = {"ae_title": "PACS", "host": "127.0.0.1", "port": free_port()}
    viewer = "https://viewer.example/?patient={patient_id}"
    with Console(console.settings.data_dir, destinations=[pacs], viewer_url=viewer) as configured:
        client = configured.program("administrator")
        study = client.get(f"/api/studies/{console.studies['held']}").json()
        assert study["viewer_url"] == "https://viewer.example/?patient=100%25"
        assert client.post("/api/health/echo", json={"ae_title": "PACS"}).status_code == 400
        with servers.storescp(tmp_path / "pacs", pacs["port"]):
            assert "answers" in client.post("/api/health/echo", json={"ae_title": "PACS"}).json()["message"]
        assert "not among" in client.post("/api/health/echo", json={"ae_title": "OTHER"}).text


def test_a_retracted_report_is_shown_nowhere_until_the_study_is_routed_anew(console):
    client, number = console.program("administrator"), console.studies["colposcopy"]
    url = f"/api/studies/{number}"
    summary = client.get(url).json()["summary"]
    assert client.post(f"{url}/retract", json={"reason": " "}).status_code == 422
    client.post(f"{url}/retract", json={"reason": "Filed under the wrong examination"}).raise_for_status()
    study = client.get(url).json()
    assert (study["state"], study["summary"], study["particulars"]) == ("retracted", None, None)
    assert not any(frame["assessed"] for frame in study["frames"])
    assert summary[:20] not in client.get("/").text + client.get(f"/studies/{number}").text
    assert client.get("/api/review?pipeline=colposcopy").json() == []
    client.post(f"{url}/route", json={"pipeline": "colposcopy"}).raise_for_status()
    assert client.get(url).json()["state"] == "receiving"


def test_the_api_acts_on_many_studies_by_number_state_or_date(console):
    client, numbers = console.program("administrator"), console.studies

    def act(**asked):
        return client.post("/api/actions", json=asked).json()

    today = f"{datetime.now().astimezone():%Y-%m-%d}"
    assert "Name the studies" in act(action="discard")["detail"]
    assert "needs a reason" in act(action="retract", state="kept")["detail"]
    assert (
        act(action="discard", date="2001-01-01")["done"]
        == act(action="discard", state="held", before=1)["done"]
        == []
    )
    assert client.get("/api/studies", params={"date": "2001-01-01"}).json()["studies"] == []
    retracted = act(action="retract", date=f"2001-01-01..{today}", reason="größe")
    assert (retracted["done"], list(retracted["refused"])) == ([1, 2], [str(numbers["held"])])
    assert client.get("/api/studies/1").json()["reason"] == "größe"
    assert "größe" in client.get("/studies/1/audit").text
    assert act(action="discard", studies=[1, 99])["refused"].keys() == {"99"}
    assert (
        console.program("reviewer").post("/api/actions", json={"action": "retry", "studies": [2]}).status_code
        == 403
    )


def test_a_damaged_picture_is_not_shown(console):
    client = console.program("viewer")
    assert client.get("/api/images/1/frames/1").status_code == 200
    for file in (console.settings.spool / "images").iterdir():
        file.write_bytes(file.read_bytes().replace(b"P-100", b"P-999"))
    assert "is damaged" in client.get("/api/images/1/frames/1").json()["detail"]


def test_a_bug_in_the_console_is_logged_without_its_values(console, monkeypatch, caplog):
    monkeypatch.setattr(findings, "frames", lambda *_: {}["Quux"])
    answer = console.program("viewer").get("/api/studies/1")
    assert (answer.status_code, answer.headers["Cache-Control"]) == (500, "no-store")
    assert "KeyError at dicom_node/console/api/studies.py:" in caplog.text
    assert "Quux" not in caplog.text + answer.text


def test_a_refusal_names_a_command_only_on_the_command_line(console, scopenode):
    client, held = console.program("administrator"), console.studies["held"]
    refusals = [
        client.post(f"/api/studies/{held}/retry"),
        client.post("/api/accounts", json={"name": "administrator-program", "role": "viewer"}),
        client.post("/api/accounts/nobody/reset"),
        client.post("/api/accounts/administrator-program/remove"),
        client.post("/api/models/abcdef/activate"),
    ]
    assert [each.status_code for each in refusals] == [400] * 5
    assert not any("scopenode" in each.text or "--" in each.text for each in refusals)
    assert "`scopenode route`" in scopenode("retry", held, "--data-dir", console.settings.data_dir).output
    blank = client.post("/api/studies/1/retract", json={"reason": " "})
    assert blank.json()["detail"] == "Fill in “reason”."


def test_an_idle_page_adds_no_view_and_each_real_one_has_its_line(console, monkeypatch):
    console.add_person("viewer")
    client, start = console.log_in("viewer"), time.monotonic()
    client.get("/studies/1")
    monkeypatch.setattr(access, "time", SimpleNamespace(monotonic=lambda: start + 660))
    client.get("/studies/1", headers={"X-Background": "1"})
    client.get("/api/images/1/frames/1", headers={"Sec-Fetch-Dest": "image"})
    assert len(console.events("study.viewed")) == 1
    client.get("/studies/1")
    views = client.get("/studies/1/audit?topic=views").text
    assert (views.count("Viewed the study"), views.count("Sent an image")) == (3, 0)
    report = client.get("/studies/1/audit?q=wrote").text
    assert "Output SHA-256" in report
    assert "{&#39;" not in report
    client.get("/studies/2", headers={"X-Background": "1"})
    assert len(console.events("study.viewed")) == 5


def test_every_action_refuses_a_stale_etag_and_needs_none(console):
    client = console.program("administrator")
    url = f"/api/studies/{console.studies['colonoscopy']}"
    seen = client.get(url).json()["etag"]
    client.post(f"{url}/retract?etag={seen}", json={"reason": "Wrong"}).raise_for_status()
    bodies = {"route": {"pipeline": "uc"}, "retract": {"reason": "x"}, "training": {"for_training": True}}
    for action in "route", "retry", "resend", "retract", "discard", "training":
        assert client.post(f"{url}/{action}?etag={seen}", json=bodies.get(action)).status_code == 409
    bulk = client.post("/api/actions", json={"action": "discard", "studies": [1], "etags": {1: seen}}).json()
    assert "has changed since" in bulk["refused"]["1"]
    client.post(f"{url}/route", json={"pipeline": "uc"}).raise_for_status()


def test_the_api_page_gives_each_call_its_roles_and_an_example(console):
    page = html.unescape(console.program("viewer").get("/api/docs").text)
    retract = page.partition("/api/studies/{study_id}/retract")[2].partition("</details>")[0]
    assert "<dd>administrator</dd>" in retract
    assert f"curl -X POST {console.url}/api/studies/1/retract" in retract
    assert """-d '{"reason": "TEXT"}'""" in retract
