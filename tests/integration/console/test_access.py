import re
import socket
import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import get_args

import httpx
import pytest
from sqlalchemy import select, update

from dicom_node.console.address import is_encrypted
from dicom_node.console.auth.access import RecentEvents
from dicom_node.console.auth.certificate import self_signed
from dicom_node.errors import UserError
from dicom_node.ledger.tables import Credential, now
from dicom_node.ledger.tables.accounts import Role
from dicom_node.settings import Settings
from tests.support.consoles import PASSWORD, Console, with_csrf_token

HTML = {"Accept": "text/html"}


@pytest.fixture
def empty(tmp_path):
    with Console(tmp_path) as console:
        yield console


def attempt(console, name, password):
    client = console.client(**{"X-CSRF-Token": "none"})
    return client.post("/api/login", json={"name": name, "password": password})


def test_each_role_reaches_only_what_it_should(empty):
    """Every operation in the OpenAPI document, so that a new one cannot be left open by mistake."""
    clients = {role: empty.program(role) for role in get_args(Role)}
    clients["nobody"] = empty.client()
    document = clients["sender"].get("/api/openapi.json").json()
    reached = {role: set() for role in clients}
    for path, methods in document["paths"].items():
        for method in methods if path.startswith("/api") else ():
            for role, client in clients.items():
                status = client.request(method, re.sub(r"\{\w+\}", "1", path)).status_code
                assert status < 500
                if status not in (401, 403):
                    reached[role].add((method, re.sub(r"/\{\w+\}|/api/", "", path)))

    assert reached["nobody"] == set()
    assert reached["sender"] == {("post", "clinical"), ("post", "clinical/file")}
    views = ["studies", "studies/audit", "images/frames", "models", "devices", "health"]
    views += ["studies/sign-off", "studies/earlier", "studies/report.pdf", "acceptance"]
    views += ["rooms", "rooms/events", "images/frames/room"]
    assert reached["viewer"] == {("get", path) for path in views}
    assert reached["reviewer"] - reached["viewer"] - reached["sender"] == {
        ("get", "review"),
        *(("post", f"studies/{what}") for what in ["reviews", "training", "clinical"]),
    }
    signing = {("post", "studies/sign-off"), ("post", "studies/sign-off/check")}
    assert reached["clinician"] == reached["reviewer"] | signing
    assert not reached["administrator"] & signing
    assert reached["administrator"] > reached["reviewer"]
    assert {"account viewer-program"} < {event["actor"] for event in empty.events("access.refused")}


def test_without_a_login_only_monitoring_answers(empty):
    client = empty.client()
    assert client.get("/healthz").json() == {"status": "ok"}
    assert "scopenode_studies" in client.get("/metrics").text
    for path in "/api/studies", "/api/openapi.json":
        assert client.get(path, headers=HTML).status_code == 401
    for path in (
        "/",
        "/studies/1",
        "/rooms",
        "/rooms/1",
        "/review",
        "/clinical",
        "/models",
        "/devices",
        "/health",
        "/accounts",
        "/api/docs",
    ):
        assert client.get(path).status_code == 401
        assert client.get(path, headers=HTML).headers["Location"].startswith("/login?next=")
    login = client.get("/login?next=//elsewhere.example")
    assert 'data-then="/"' in login.text
    assert login.headers["Cache-Control"] == "no-store"
    assert login.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_a_person_goes_from_a_link_to_a_password_and_can_be_reset(empty, scopenode):
    def users(*arguments):
        return scopenode("users", *arguments, "--data-dir", empty.settings.data_dir)

    assert "No accounts yet" in users("list").output
    link = users("add", "Endo.Lead", "--role", "reviewer").output.split()[-1]
    assert link.startswith(f"{empty.url}/welcome#")
    assert attempt(empty, "endo.lead", "").status_code == 400
    client, code = empty.client(**{"X-CSRF-Token": "none"}), {"code": link.partition("#")[2]}
    assert "HttpOnly" in client.post("/api/login/link", json=code).headers["Set-Cookie"]
    assert "has been used" in client.post("/api/login/link", json=code).text
    with_csrf_token(client)
    assert "12 to 200" in client.post("/api/password", json={"new": "short", "repeated": "short"}).text
    client.post("/api/password", json={"new": PASSWORD, "repeated": PASSWORD}).raise_for_status()

    second, again = empty.log_in(" ENDO.lead "), {"new": PASSWORD * 2, "repeated": PASSWORD * 2}
    assert "current password is wrong" in second.post("/api/password", json=again).text
    second.post("/api/password", json=again | {"current": PASSWORD}).raise_for_status()
    assert client.get("/api/studies").status_code == 401
    users("role", "endo.lead", "viewer")
    assert second.get("/review").status_code == 403
    assert "person's account" in users("token", "endo.lead").output
    assert "/welcome#" in users("reset", "endo.lead").output
    assert second.get("/api/studies").status_code == 401
    assert attempt(empty, "endo.lead", PASSWORD * 2).status_code == 400

    tokens = [users("token", "lab").stdout.strip() for _ in range(2)]
    lab = [empty.client(Authorization=f"Bearer {token}") for token in tokens]
    assert [each.post("/api/clinical", json=[]).status_code for each in lab] == [401, 200]
    assert re.search(r"lab +sender +token until", users("list").output)
    users("remove", "lab")
    assert lab[1].post("/api/clinical", json=[]).status_code == 401
    stored = b"".join(file.read_bytes() for file in empty.settings.data_dir.glob("scopenode.db*"))
    assert not any(secret.encode() in stored for secret in [PASSWORD, code["code"], *tokens])


def test_a_change_needs_the_token_of_its_own_session(empty):
    empty.add_person("reviewer")
    client, other = empty.log_in("reviewer"), empty.log_in("reviewer")
    for token in "", other.headers["X-CSRF-Token"]:
        assert client.post("/api/clinical", json=[], headers={"X-CSRF-Token": token}).status_code == 403
    assert client.post("/api/clinical", json=[]).status_code == 200
    assert (
        empty.client().post("/api/login", json={"name": "reviewer", "password": PASSWORD}).status_code == 403
    )
    cookies = dict(client.cookies)
    client.post("/api/logout")
    client.cookies = cookies
    assert client.get("/").status_code == 401


def test_a_session_ends_when_idle_and_after_twelve_hours(empty):
    def expiry(**values):
        with empty.ledger.write() as session:
            if values:
                session.execute(update(Credential).filter_by(kind="session").values(**values))
            return session.scalar(select(Credential.expires_at).filter_by(kind="session"))

    empty.add_person("viewer")
    client, soon = empty.log_in("viewer"), expiry(expires_at=now() + timedelta(minutes=5))
    assert client.get("/", headers={"X-Background": "1"}).status_code == 200
    assert expiry() == soon
    client.get("/")
    assert expiry() > now() + timedelta(minutes=29)
    expiry(issued_at=now() - timedelta(hours=12))
    client.get("/")
    assert client.get("/").status_code == 401


def test_guesses_are_throttled_even_at_once_and_lock_nobody_else_out(empty):
    for role in "viewer", "reviewer":
        empty.add_person(role)
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: attempt(empty, "viewer", f"guess {n}").status_code, range(8)))
    assert sorted(statuses) == [400] * 5 + [429] * 3
    assert attempt(empty, "viewer", PASSWORD).status_code == 429
    assert [attempt(empty, "reviewer", PASSWORD).status_code for _ in range(6)] == [200] * 6
    assert (
        attempt(empty, PASSWORD, "typed in the wrong field").json() == attempt(empty, "reviewer", "x").json()
    )
    actors = [event["actor"] for event in empty.events("login.failed")]
    assert actors == ["account viewer"] * 5 + ["unknown", "account reviewer"]


def test_a_count_is_forgotten_in_time(monkeypatch):
    recent, start = RecentEvents(900), time.monotonic()
    assert [recent.add("key"), recent.add("key"), recent.add("other", 0)] == [1, 2, 0]
    monkeypatch.setattr(time, "monotonic", lambda: start + 901)
    assert recent.add("key", 0) == 0


def test_administrators_manage_others_but_cannot_lock_themselves_out(empty):
    empty.add_person("administrator")
    client = empty.log_in("administrator")
    assert (
        "/welcome#" in client.post("/api/accounts", json={"name": "ward", "role": "viewer"}).json()["secret"]
    )
    assert "exists" in client.post("/api/accounts", json={"name": "WARD", "role": "viewer"}).text
    assert "no spaces" in client.post("/api/accounts", json={"name": "a b", "role": "viewer"}).text
    assert "lock you out" in client.post("/api/accounts/administrator/remove").text
    client.post("/api/accounts/ward/role", json={"role": "reviewer"})
    assert [each["role"] for each in client.get("/api/accounts").json()] == ["administrator", "reviewer"]


@pytest.mark.parametrize(
    ("host", "encrypted"),
    [
        ("127.0.0.1", False),
        ("::1", False),
        ("localhost", False),
        ("0.0.0.0", True),
        ("::", True),
        ("node", True),
    ],
)
def test_only_loopback_goes_without_https(host, encrypted):
    assert is_encrypted(Settings(http_host=host)) is encrypted


def test_beyond_loopback_it_speaks_only_https_with_a_certificate_that_it_keeps(tmp_path):
    # The setting decides on HTTPS; the test's socket stays on loopback.
    with Console(tmp_path, http_host="0.0.0.0") as console:
        assert console.url == f"https://{socket.gethostname()}:{console.settings.http_port}"
        console.url = f"https://127.0.0.1:{console.settings.http_port}"
        certificate = (tmp_path / "console.crt").read_bytes()
        console.add_person("viewer")
        client = console.log_in("viewer", verify=ssl.create_default_context(cadata=certificate.decode()))
        assert [(each.name[:7], each.secure) for each in client.cookies.jar] == [("__Host-", True)]
        with pytest.raises(httpx.TransportError):
            client.get(console.url.replace("https", "http"))
    assert self_signed(console.settings)[0].read_bytes() == certificate
    assert stat.S_IMODE((tmp_path / "console.key").stat().st_mode) == 0o600
    with pytest.raises(UserError, match="PEM files that belong together"):
        Console(tmp_path, http_certificate=tmp_path / "console.crt")


def test_a_reset_ends_the_lock_after_failed_logins(empty, scopenode):
    empty.add_person("viewer")
    assert [attempt(empty, "viewer", "wrong").status_code for _ in range(6)][-1] == 429
    link = scopenode("users", "reset", "viewer", "--data-dir", empty.settings.data_dir).output.split()[-1]
    client = empty.client(**{"X-CSRF-Token": "none"})
    client.post("/api/login/link", json={"code": link.partition("#")[2]})
    with_csrf_token(client).post("/api/password", json={"new": PASSWORD, "repeated": PASSWORD})
    assert attempt(empty, "viewer", PASSWORD).status_code == 200


def test_programs_stay_programs_and_people_stay_people(empty, scopenode):
    def users(*arguments):
        return scopenode("users", *arguments, "--data-dir", empty.settings.data_dir).output

    client, old = empty.program("administrator"), empty.program("viewer")
    token = client.post("/api/accounts/viewer-program/reset").json()["secret"]
    new = empty.client(Authorization=f"Bearer {token}")
    assert [each.get("/api/studies").status_code for each in (old, new)] == [401, 200]
    assert "new token" in users("reset", "viewer-program")
    taken = {"name": "viewer-program", "role": "viewer"}
    assert client.post("/api/accounts/tokens?etag=none", json=taken).status_code == 409

    users("add", "endo", "--role", "clinician", "--full-name", "TEST^Zoë")
    assert "only a program" in users("role", "endo", "sender")
    [seen] = [each for each in client.get("/api/accounts").json() if each["name"] == "endo"]
    assert (seen["role"], seen["full_name"], seen["is_program"]) == ("clinician", "TEST^Zoë", False)
    client.post("/api/accounts/endo/full-name", json={"full_name": "TEST^Other"}).raise_for_status()
    assert "TEST^Other" in users("list")
    assert "no backslash" in users("full-name", "endo", "A\\B")
    assert client.post(f"/api/accounts/endo/remove?etag={seen['etag']}").status_code == 409
