"""A console on a port of its own, and clients and a browser to use it with."""

import json
import re
import socket
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import httpx
import numpy as np
from sqlalchemy import select

from dicom_node.console.address import console_url, login_link
from dicom_node.console.server import serving
from dicom_node.ledger import accounts
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
from tests.support.programs import program
from tests.support.studies import study, uncompressed
from training.demo import studies as demo_studies

PASSWORD = "a few plain words"
MARKUP = "<img src=x onerror=alert(1)>"


def clinic_studies():
    colonoscopy = study(
        "uc",
        [False, False, True, True, False],
        PatientName="MÜLLER^TEST",
        PatientID="P-100",
        StudyDate="20240315",
    )
    uncompressed(colonoscopy[-1], np.zeros((240, 320, 3), np.uint8))
    saline, _, acetic, _ = demo_studies.colposcopy()
    colposcopy = [saline, acetic]
    for image in colposcopy:
        image.update({"PatientName": "TEST^CERVIX", "PatientID": "000200", "AccessionNumber": "A7"})
        image.AcquisitionContextSequence = []
    unknown = study(
        "uc", [False], PatientName=MARKUP, PatientID="100%", StudyDescription="", BodyPartExamined=""
    )
    unknown[0].Manufacturer = MARKUP
    for image in colonoscopy:
        image.update(
            {"SpecificCharacterSet": "ISO_IR 192", "Manufacturer": "Generated", "StationName": "ROOM1"}
        )
    return {"colonoscopy": colonoscopy, "colposcopy": colposcopy, "held": unknown}


class Console(ExitStack):
    def __init__(self, data_dir, studies=None, port=0, **settings):
        super().__init__()
        listener = self.enter_context(socket.create_server(("127.0.0.1", port)))
        self.settings = Settings(data_dir=data_dir, http_port=listener.getsockname()[1], **settings)
        self.studies, self.url, self.ledger = (
            studies,
            console_url(self.settings),
            Ledger(self.settings, create=True),
        )
        self.callback(self.ledger.engine.dispose)
        self.problems = []
        ingest = Ingest(self.settings, self.ledger, self.ledger.open_spool())
        self.enter_context(serving(ingest, listener, self.problems.copy))

    def client(self, verify=False, **headers):
        return self.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=30, verify=verify, trust_env=False)
        )

    def program(self, role):
        with self.ledger.write() as session:
            token = accounts.new_token(session, f"{role}-program", role, timedelta(days=1), "test")
        return self.client(Authorization=f"Bearer {token}")

    def add_person(self, role, name=None):
        """Add a person, named after their role by default, and return their one-time link."""
        with self.ledger.write() as session:
            account = accounts.add(session, name or role, role, "test")
            accounts.set_password(session, account, accounts.hashed(PASSWORD), "test")
            return login_link(self.url, accounts.invite(session, account, "test"))

    def log_in(self, name, password=PASSWORD, **options):
        client = self.client(**{"X-CSRF-Token": "none"}, **options)
        client.post("/api/login", json={"name": name, "password": password}).raise_for_status()
        return with_csrf_token(client)

    def events(self, action):
        with self.ledger.read() as session:
            rows = session.scalars(select(AuditEvent).filter_by(action=action).order_by("id"))
            return [{"actor": row.actor, "study_uid": row.study_uid} | json.loads(row.detail) for row in rows]


@contextmanager
def room_screens(client, room):
    """Follow a room as a browser does, and yield an iterator over its screens."""
    path = f"/api/rooms/{room.key}/events"
    with client.stream("GET", path, headers={"Accept": "text/event-stream"}) as response:
        lines = response.raise_for_status().iter_lines()
        yield (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


def with_csrf_token(client):
    client.headers["X-CSRF-Token"] = re.search(r'csrf-token" content="(\w+)', client.get("/password").text)[1]
    return client


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@contextmanager
def page_at(browser, link, width=1440, height=900):
    """Logged in by a one-time link. A script error, or a breach of the security policy, fails the test."""
    with browser.new_context(viewport={"width": width, "height": height}, base_url=link) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.goto(link)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("/password")
        yield page
    assert faults == []


def wait_for_picture(page, position=None):
    """Wait until the page shows a picture, as a reviewer would."""
    page.locator(f"#stage img[alt='Image {position}']" if position else "#stage img").first.evaluate(
        "image => image.decode()"
    )


def slow_down(page, milliseconds=200):
    """Delay each of the page's requests, as a slow network does."""
    conditions = {"offline": False, "latency": milliseconds, "downloadThroughput": -1, "uploadThroughput": -1}
    devtools = page.context.new_cdp_session(page)
    devtools.send("Network.enable")
    devtools.send("Network.emulateNetworkConditions", conditions)
