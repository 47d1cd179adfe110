"""People log in through a real OpenID Connect provider, which speaks HTTPS on loopback."""

import logging
import ssl
import threading
from operator import attrgetter
from urllib.parse import urlsplit

import httpx
import oidc_provider_mock
import pytest
from authlib.oauth2 import OAuth2Request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from flask import request
from playwright.sync_api import expect
from pydantic import ValidationError
from werkzeug.serving import make_server

from dicom_node.console.auth.certificate import self_signed
from dicom_node.settings import Settings
from dicom_node.settings.oidc import Oidc
from tests.support.consoles import PASSWORD, Console, with_csrf_token
from tests.support.programs import free_port

GROUPS = [
    {"name": "it", "role": "administrator"},
    {"name": "room-1", "role": "clinician", "origins": ["ROOM1"]},
    {"name": "room-2", "role": "clinician", "origins": ["ROOM2"]},
    {"name": "consultants", "role": "clinician"},
    {"name": "staff", "role": "viewer"},
]


class Provider:
    """The provider is at localhost and the console at 127.0.0.1, which a browser takes for two sites."""

    def __init__(self, folder):
        self.certificate, key, _ = self_signed(Settings(data_dir=folder))
        self.trust = ssl.create_default_context(cafile=self.certificate)
        self.app = oidc_provider_mock.app(require_client_registration=True, require_nonce=True)
        self.asked = {}
        self.app.before_request(lambda: self.asked.update(request.values))
        self.server = make_server(
            "localhost", 0, self.app, threaded=True, ssl_context=(self.certificate, key)
        )
        self.url = f"https://localhost:{self.server.server_port}"
        self.client = httpx.Client(base_url=self.url, verify=self.trust, trust_env=False)

    def console(self, folder, **changes):
        """Return a console that is registered at this provider."""
        url = f"http://127.0.0.1:{(port := free_port())}"
        registration = {"redirect_uris": [f"{url}/login/sso/callback"]}
        client = self.client.post("/oauth2/clients", json=registration).json()
        oidc = {name: client[name] for name in ("client_id", "client_secret")}
        oidc |= {"issuer": self.url, "authority": self.certificate, "groups": GROUPS}
        return Console(folder, port=port, oidc=oidc | changes)

    def set_user(self, subject, groups, **claims):
        claims = {"groups": groups, "preferred_username": "doctor", "name": "Tëst Doctor"} | claims
        self.client.put(f"/users/{subject}", json=claims).raise_for_status()

    def authorize(self, browser, subject, destination="/"):
        """Begin a login, and return the address to which the provider sends the browser back."""
        there = browser.get("/login/sso", params={"next": destination}).headers["Location"]
        answer = self.client.post(there, data={"sub": subject})
        assert answer.is_redirect, answer.text
        return httpx.URL(answer.headers["Location"])

    def log_in(self, console, subject):
        browser = console.client()
        assert browser.get(self.authorize(browser, subject)).status_code == 303
        return with_csrf_token(browser)


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    provider = Provider(tmp_path_factory.mktemp("provider"))
    thread = threading.Thread(target=provider.server.serve_forever, args=[0.05])
    thread.start()
    with provider.client, pytest.MonkeyPatch.context() as patch:
        for name in "redirect_uri", "data":  # The mock provider reads these where Authlib once had them.
            patch.setattr(OAuth2Request, name, property(attrgetter(f"payload.{name}")), raising=False)
        yield provider
    provider.server.shutdown()
    thread.join()


@pytest.fixture
def console(provider, tmp_path):
    with provider.console(tmp_path) as console:
        yield console


def accounts_of(console):
    listed = console.program("administrator").get("/api/accounts").json()
    return [each for each in listed if each["issuer"]]


def test_a_person_logs_in_with_a_browser(provider, console, browser, caplog):
    caplog.set_level(logging.DEBUG)
    provider.set_user("1", ["staff", "room-1"])
    with browser.new_context(ignore_https_errors=True) as context:
        # The provider's page would fetch a style sheet from the internet.
        context.route(
            lambda url: urlsplit(url).hostname not in ("localhost", "127.0.0.1"), lambda it: it.abort()
        )
        page = context.new_page()
        page.goto(f"{console.url}/devices")
        page.get_by_role("link", name="Use single sign-on").click()
        page.get_by_role("button", name="Deny").click()
        expect(page.get_by_role("alert")).to_have_text("The provider did not log you in.")
        page.goto(f"{console.url}/devices")
        page.get_by_role("link", name="Use single sign-on").click()
        page.get_by_placeholder("sub").fill("1")
        page.get_by_role("button", name="Authorize").click()
        expect(page.get_by_text("You see only the studies from ROOM1.")).to_be_visible()
        assert page.url == f"{console.url}/devices"
        cookies = [each["value"] for each in context.cookies(console.url)]
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url("**/login")

    [account] = accounts_of(console)
    assert (account["role"], account["full_name"]) == ("clinician", "Tëst Doctor")
    assert [each["by"] for each in console.events("login.succeeded")] == ["single sign-on"]
    asked = provider.asked
    assert create_s256_code_challenge(asked["code_verifier"]) == asked["code_challenge"]
    # The first is the provider's log. The second is switched off, but pytest listens to it all the same.
    logged = [each.getMessage() for each in caplog.records if each.name not in ("werkzeug", "uvicorn.access")]
    for secret in asked["code_verifier"], asked["code"], console.settings.oidc.client_secret, *cookies:
        assert secret not in " ".join([*logged, repr(console.settings)])


def test_an_account_follows_its_groups(provider, console):
    provider.set_user("2", ["it"])
    first = provider.log_in(console, "2")
    assert first.get("/api/accounts").status_code == 200
    provider.set_user("2", "room-2", preferred_username="renamed", name="Too long " * 9)
    provider.log_in(console, "2")
    assert first.get("/api/accounts").status_code == 403
    [account] = accounts_of(console)
    assert (account["role"], account["origins"], account["full_name"]) == ("clinician", ["ROOM2"], "")

    provider.set_user("2", ["canteen"])
    browser = console.client()
    refusal = browser.get(provider.authorize(browser, "2"))
    assert (refusal.status_code, "in no group" in refusal.text) == (403, True)
    assert [each.get("/api/me").status_code for each in (first, browser)] == [401, 401]
    [event] = console.events("login.refused")
    assert (event["actor"], event["subject"]) == (f"account {account['name']}", "2")


def test_namesakes_stay_apart_and_nobody_bypasses_the_provider(provider, console):
    console.add_person("administrator", "doctor")
    for subject in "34":
        provider.set_user(subject, ["staff"])
    browsers = [provider.log_in(console, subject) for subject in "34"]
    local = console.log_in("doctor")
    people = [each.get("/api/me").json() for each in (*browsers, local)]
    assert [each["role"] for each in people] == ["viewer", "viewer", "administrator"]
    assert len({each["name"] for each in people}) == 3

    name = people[0]["name"]
    changes = {"role": {"role": "reviewer"}, "origins": {"origins": []}, "full-name": {}, "reset": None}
    refusals = [local.post(f"/api/accounts/{name}/{what}", json=body) for what, body in changes.items()]
    refusals.append(local.post("/api/accounts/tokens", json={"name": name, "role": "viewer"}))
    refusals.append(browsers[0].post("/api/password", json={"new": PASSWORD, "repeated": PASSWORD}))
    assert [each.status_code for each in refusals] == [400] * 6
    assert "Single sign-on" in local.get("/accounts").text


def test_a_login_works_once_and_only_where_it_began(provider, console):
    provider.set_user("5", ["staff"])
    browser = console.client()
    older_tab = provider.authorize(browser, "5", "//elsewhere.example")
    newer_tab = provider.authorize(browser, "5", "/health")
    assert console.client().get(older_tab).status_code == 400
    assert browser.get(older_tab.copy_set_param("state", "other")).status_code == 400
    assert [browser.get(tab).headers["Location"] for tab in (older_tab, newer_tab)] == ["/", "/health"]
    assert browser.get(older_tab).status_code == 400

    # This provider ignores PKCE, so the nonce is what refuses the code of another login.
    other = console.client()
    code = provider.authorize(browser, "5").params["code"]
    assert other.get(provider.authorize(other, "5").copy_set_param("code", code)).status_code == 502
    assert other.get("/api/me").status_code == 401
    assert len(console.events("login.failed")) == 1


@pytest.mark.parametrize("cause", ["cannot be reached", "CERTIFICATE_VERIFY_FAILED", "oidc.authority"])
def test_local_logins_work_without_the_provider(provider, tmp_path, caplog, cause):
    changes = {
        "cannot be reached": {"issuer": f"https://localhost:{free_port()}"},
        "CERTIFICATE_VERIFY_FAILED": {"authority": None},
        "oidc.authority": {"authority": tmp_path / "absent.pem"},
    }
    with provider.console(tmp_path, **changes[cause]) as console:
        answer = console.client().get("/login/sso")
        assert (answer.status_code, 'name="password"' in answer.text) == (502, True)
        assert cause in caplog.text
        console.add_person("viewer")
        assert console.log_in("viewer").get("/").status_code == 200


def test_groups_and_settings():
    settings = {"issuer": "https://login.example", "client_id": "node", "groups": GROUPS}
    grant = Oidc(**settings).grant
    assert grant(["staff", "room-2", "room-1"]).origins == ("ROOM1", "ROOM2")
    assert grant(["room-1", "consultants"]).origins == ()
    assert grant(["room-1", "it"]).role == "administrator"
    assert grant(["IT"]) is None
    for fault in (
        {"issuer": "http://login.example"},
        {"groups": [GROUPS[1] | {"origins": []}]},
        {"groups": []},
    ):
        with pytest.raises(ValidationError):
            Oidc(**settings | fault)
