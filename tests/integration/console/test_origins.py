"""An account that is limited to some origins learns nothing of other studies, and changes none."""

import shutil

import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import select

from dicom_node.console.app import create_app
from dicom_node.ledger import accounts
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.studies import actions, retraction
from dicom_node.ledger.studies.rooms import Room
from dicom_node.ledger.tables import AuditEvent, ShadowRun
from tests.support.consoles import Console
from tests.support.stepped import OTHER_PATIENT, Pacs, SteppedNode, changed, small_study

NOT_WALKED = {"/static", "/metrics", "/api/login", "/api/login/link", "/api/logout", "/api/password"}
"""These routes need no login, or change it."""
STUDIES = [1, 2, 3, 4]
"""The first study is the account's own. Each study has one image, with the same number."""
PATH_VALUES = {"frame": 1, "layer": "outline", "checksum": "abcdef", "pipeline": "uc", "study_uid": "1.2"}
PATH_VALUES |= {"name": "clinician", "digest": "abcdef", "key": Room("ROOM2", "").key}
BODIES = {
    "/api/studies/{study_id}/route": [{"pipeline": "uc"}],
    "/api/studies/{study_id}/retract": [{"reason": "A test"}],
    "/api/studies/{study_id}/reviews": [{"frames": [{"image_id": 2}], "labels": {"unclear": True}}],
    "/api/studies/{study_id}/training": [{"for_training": True}],
    "/api/studies/{study_id}/sign-off": [{"version": 1}],
    "/api/actions": [
        {"action": "discard", "studies": STUDIES[1:]},
        {"action": "discard", "state": "attention"},
        {"action": "discard", "state": "in progress"},
    ],
}
QUERIES = {"/api/studies": ["", "?q=xyzzy", "?state=unsigned", "?state=attention"]}


def calls(node):
    """Yield a request for each route of the app and each study. Those that change spare the own study."""
    for route in iter_route_contexts(create_app(node.ingest, list).routes):
        if route.path in NOT_WALKED:
            continue
        for method in sorted(route.methods):
            # A study's own trail grows with each look at it.
            numbers = STUDIES if method == "GET" and not route.path.endswith("/audit") else STUDIES[1:]
            paths = {route.path.format(study_id=each, image_id=each, **PATH_VALUES) for each in numbers}
            for path in sorted(paths):
                for query in QUERIES.get(route.path, [""]):
                    for body in BODIES.get(route.path, [{}]) if method != "GET" else [None]:
                        yield method, path + query, body


def answers(client, requests):
    found = {}
    for method, path, body in requests:
        answer = client.request(method, path, json=body)
        # A request that is refused as malformed would prove nothing. Give a new route its body above.
        assert answer.status_code not in (401, 422, 500), (method, path, answer.text)
        found[f"{method} {path} {body}"] = answer.status_code, answer.headers.get("Location"), answer.text
    return found


def limit(console, name, *origins):
    with console.ledger.write() as session:
        accounts.set_origins(session, accounts.named(session, name), origins, "test")


@pytest.fixture
def node(tmp_path):
    return SteppedNode(tmp_path, Pacs("ROOM1"), Pacs("ROOM2"))


@pytest.fixture
def console(node):
    with Console(node.data_dir, destinations=node.settings.destinations) as console:
        yield console


def test_no_route_answers_otherwise_once_foreign_studies_exist(node, console, monkeypatch):
    disk = shutil.disk_usage(node.data_dir)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with node.ledger.write() as session:
        checksum = bundles.register(session, node.analyst.bundle, "test").checksum
    node.run(small_study(1, StudyDate="20240601"), "ROOM1")
    clients = {}
    for role in "administrator", "clinician":
        console.add_person(role)
        limit(console, role, "ROOM1")
        clients[role] = console.log_in(role)
    console.add_person("clinician", "unlimited")
    unlimited = console.log_in("unlimited")
    requests = list(calls(node))
    before = {role: answers(client, requests) for role, client in clients.items()}
    assert before["clinician"]["GET /studies/1/sign None"][0] == 200

    # The foreign studies are the same patient's earlier one, a retracted one, and one that waits.
    node.run(small_study(1, StudyDate="20230101"), "ROOM2")
    assert unlimited.post("/api/studies/2/sign-off", json={"version": 1}).status_code == 200
    node.run(small_study(1, **OTHER_PATIENT), "ROOM2")
    node.pacs["ROOM2"].is_up = False
    node.act(retraction.retract, 3, spool=node.spool, reason="A test")
    node.run(small_study(1), "ROOM2")
    node.act(actions.retry, 4)
    with node.ledger.write() as session:
        session.add(ShadowRun(checksum=checksum, against=checksum, study_id=2, differs=True))
    assert unlimited.get("/api/models").json()[0]["comparison"]["differences"]
    assert unlimited.get("/api/studies/1/earlier").json()["study_id"] == 2
    assert unlimited.get("/api/health").json()["warnings"]

    foreign = select(AuditEvent.id).where(AuditEvent.study_uid != node.study(1).study_uid)
    with node.ledger.read() as session:
        events = session.scalars(foreign).all()
    for role, client in clients.items():
        for call, answer in answers(client, requests).items():
            assert answer == before[role][call], (role, call)
    with node.ledger.read() as session:
        assert session.scalars(foreign).all() == events
    assert clients["administrator"].post("/api/studies/1/discard").status_code == 200


def test_a_limited_administrator_has_no_right_that_reaches_all_origins(node, console):
    console.add_person("administrator")
    client = console.log_in("administrator")
    limit(console, "administrator", "ROOM1")
    node_wide = "/api/accounts", "/accounts", "/api/clinical", "/api/patients", "/api/pipelines", "/dicomweb"
    requests = [each for each in calls(node) if each[1].startswith((*node_wide, "/api/models/"))]
    assert len(requests) > 15
    assert {status for status, *_ in answers(client, requests).values()} == {403}
    assert "limited to some origins" in client.get("/api/accounts").text


def test_a_study_belongs_to_each_origin_that_sent_it_without_a_conflict(node, console):
    client = console.program("viewer")
    limit(console, "viewer-program", "Gateway", "ROOM1")
    images = small_study()
    node.run(images[:1], "ROOM2")
    node.run(changed(images[1:], **OTHER_PATIENT), "ROOM1")
    node.run(small_study(1), "account gateway")
    both = small_study(1)
    node.run(both, "ROOM2")
    node.run(both, "ROOM1")
    assert [each["id"] for each in client.get("/api/studies").json()["studies"]] == [3, 2]


def test_limits_are_set_by_command_and_by_api(node, console, scopenode):
    def users(*arguments):
        return scopenode("users", *arguments, "--data-dir", node.data_dir)

    def origins():
        return {each["name"]: each["origins"] for each in client.get("/api/accounts").json()}

    client = console.program("administrator")
    users("add", "nurse", "--role", "viewer", "--origin", "ROOM2", "--origin", "ROOM1")
    assert "ROOM1, ROOM2" in users("list").output
    assert "give --all" in users("origins", "nurse").output
    assert "not limited" in users("origins", "nurse", "--all").output
    assert (
        "only the studies from A, B"
        in client.post("/api/accounts/nurse/origins", json={"origins": "B, A"}).text
    )
    assert client.post("/api/accounts/nurse/origins", json={}).status_code == 422
    client.post("/api/accounts/tokens", json={"name": "board", "role": "viewer", "origins": ["ROOM1"]})
    users("token", "board", "--role", "viewer")
    assert origins() == {"administrator-program": [], "board": ["ROOM1"], "nurse": ["A", "B"]}
    assert "cannot be limited" in users("token", "lab", "--origin", "ROOM1").output
    assert console.events("account.changed")[0]["origins"] == ["ROOM1", "ROOM2"]
