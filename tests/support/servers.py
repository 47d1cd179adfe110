"""Orthanc, DCMTK, Redis, PostgreSQL and the node itself, each on loopback ports of its own."""

import json
import os
import shutil
import signal
import tempfile
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from subprocess import Popen

from pydicom import dcmread
from sqlalchemy import make_url, select

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import Study
from dicom_node.settings import Settings
from tests.support.programs import BIN, background, free_port, program, run, wait_for, wait_for_port
from tests.support.studies import encoded


@dataclass
class Orthanc:
    port: int
    http_port: int

    def call(self, path, body=None, method=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(f"http://127.0.0.1:{self.http_port}{path}", data, method=method)
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response) if "json" in response.headers["Content-Type"] else response.read()

    def upload(self, images):
        [study] = {self.call("/instances", encoded(image))["ParentStudy"] for image in images}
        return study

    def forward(self, study, port):
        self.call("/modalities/node", {"AET": "SCOPENODE", "Host": "127.0.0.1", "Port": port}, "PUT")
        assert self.call("/modalities/node/store", {"Resources": [study]})["FailedInstancesCount"] == 0

    def instances(self, study):
        listed = self.call(f"/studies/{study}/instances")
        return [dcmread(BytesIO(self.call(f"/instances/{each['ID']}/file"))) for each in listed]


@contextmanager
def orthanc(folder, **more):
    folder.mkdir(exist_ok=True)
    server = Orthanc(free_port(), free_port())
    settings = {
        "DicomAet": "ORTHANC",
        "DicomPort": server.port,
        "HttpPort": server.http_port,
        "StorageDirectory": str(folder),
        "IndexDirectory": str(folder),
        # Orthanc listens on every interface, so it must know its callers.
        "RemoteAccessAllowed": False,
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
    }
    (folder / "orthanc.json").write_text(json.dumps(settings | more))
    with background(program("Orthanc"), folder / "orthanc.json", log=folder / "orthanc.log"):
        wait_for_port(server.http_port)
        yield server


@contextmanager
def storescp(folder, port, *options):
    """DCMTK's receiver. Yields a function that reads what it has stored."""
    folder.mkdir(exist_ok=True)
    with background(
        program("storescp"), *(options or ["+xa"]), "-od", folder, port, log=folder.with_suffix(".log")
    ):
        wait_for_port(port)
        yield lambda: [dcmread(path) for path in sorted(folder.iterdir())]


@contextmanager
def redis(folder):
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    with background(program("redis-server"), *options, log=folder / "redis.log"):
        wait_for_port(port)
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def postgresql_cluster():
    """Yields the server's command, the options to run it with, and its URL."""
    port, initdb = free_port(), program("initdb")
    with tempfile.TemporaryDirectory() as folder:
        owner = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "postgres")
            owner["user"] = "postgres"
        run(initdb, "-D", folder, "--username=scopenode", "--auth=trust", "-EUTF8", "-N", check=True, **owner)
        command = [program("postgres"), "-D", folder, "-p", port, "-h", "127.0.0.1", "-k", folder]
        yield command, owner, f"postgresql://scopenode@127.0.0.1:{port}/postgres"


@contextmanager
def postgresql():
    with (
        postgresql_cluster() as (command, owner, url),
        background(*command, log=(log := Path(owner["cwd"]) / "log"), **owner) as server,
    ):
        wait_for(lambda: "ready to accept" in log.read_text())
        try:
            yield url
        finally:
            server.send_signal(signal.SIGINT)  # SIGTERM would wait for every client.


@contextmanager
def pgbouncer(database_url):
    """Yields the URL of a pooler that lends its connections for one transaction at a time."""
    port = free_port()
    server_port = make_url(database_url).port
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server_port} user=scopenode\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        owner = {}
        if os.geteuid() == 0:  # PgBouncer refuses to run as root.
            for path in folder, folder / "pgbouncer.ini":
                shutil.chown(path, "postgres")
            owner["user"] = "postgres"
        with background(program("pgbouncer"), folder / "pgbouncer.ini", log=folder / "log", **owner):
            wait_for_port(port)
            yield database_url.replace(f":{server_port}/", f":{port}/")


@contextmanager
def rsyslog(folder, tls):
    """Yields the port of a repository that checks its callers' certificates, and the file of its messages."""
    port = free_port()
    messages = folder / "messages"
    messages.touch()
    (folder / "rsyslog.conf").write_text(
        f'global(maxMessageSize="64k" defaultNetstreamDriverCAFile="{tls["authority"]}" '
        f'defaultNetstreamDriverCertFile="{tls["certificate"]}" '
        f'defaultNetstreamDriverKeyFile="{tls["key"]}")\n'
        'module(load="imtcp" streamDriver.name="gtls" streamDriver.mode="1" '
        'streamDriver.authMode="x509/certvalid")\n'
        'template(name="text" type="string" string="%msg%\\n")\n'
        f'ruleset(name="audit") {{ action(type="omfile" file="{messages}" template="text") }}\n'
        f'input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="audit")\n'
    )
    options = ["-n", "-iNONE", "-f", folder / "rsyslog.conf"]
    with background(program("rsyslogd"), *options, log=folder / "rsyslog.log"):
        wait_for_port(port)
        yield port, messages


@dataclass
class Node:
    """A running `scopenode serve`."""

    process: Popen
    port: int
    http_port: int
    data_dir: Path
    log: Path
    env: dict
    ledger: Ledger

    def command(self, *arguments):
        return run(BIN / "scopenode", *arguments, "--data-dir", self.data_dir, env=self.env)

    def study(self, uid):
        with self.ledger.read() as session:
            return session.scalar(select(Study).where(Study.study_uid == uid))

    def wait_for_state(self, uid, state):
        return wait_for(lambda: (study := self.study(uid)) and study.state == state and study)

    def actions(self, uid):
        with self.ledger.read() as session:
            return [event.action for event in audit.trail(session, uid)]


@contextmanager
def node(folder, *flags, env=None, wrapper=(), **options):
    port, http_port, data_dir, env = free_port(), free_port(), folder / "node", env or {}
    log = folder / f"node-{port}.log"
    command = ["serve", "--data-dir", data_dir, "--port", port, "--http-port", http_port, "--quiet-period", 1]
    with background(*wrapper, BIN / "scopenode", *command, *flags, log=log, env=env, **options) as process:
        wait_for(lambda: "Listening" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        ledger = Ledger(Settings(data_dir=data_dir, database_url=env.get("SCOPENODE_DATABASE_URL")))
        try:
            yield Node(process, port, http_port, data_dir, log, env, ledger)
        finally:
            ledger.engine.dispose()
            print(log.read_text())
    assert "Traceback" not in log.read_text()
