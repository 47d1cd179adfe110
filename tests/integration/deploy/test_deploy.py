"""The files in deploy/, each checked by its own tool, and the metrics that the alerts read."""

import json
import re
import shutil
from datetime import timedelta
from ipaddress import ip_address, ip_network

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from dicom_node.console.metrics import Metrics
from dicom_node.imaging.identity import Identity
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.studies import identity
from dicom_node.ledger.tables import Delivery, Heartbeat, Job, Report, Result, State, Study, now
from dicom_node.settings import Settings
from tests.support.programs import BIN, ROOT, program, run

DEPLOY = ROOT / "deploy"
PASSWORDS = {f"{name}_PASSWORD": f"secret-{name}" for name in ("POSTGRES", "REDIS", "ORTHANC")}


def compose(**env):
    command = [found] if (found := shutil.which("docker-compose")) else [shutil.which("docker"), "compose"]
    if not command[0] or "Docker Compose" not in run(*command, "version").stdout:
        pytest.skip("needs Docker Compose 2")
    options = ["--env-file", "/dev/null", "--profile", "trial", "--profile", "gpu"]
    return run(*command, *options, "config", "--format", "json", cwd=DEPLOY, env=env)


@pytest.mark.parametrize("name", PASSWORDS)
def test_the_stack_has_no_default_password(name):
    refused = compose(**PASSWORDS | {name: ""})
    assert refused.returncode
    assert name in refused.stderr


def test_the_trial_stack_is_closed_and_its_parts_know_each_other(monkeypatch):
    stack = json.loads(compose(**PASSWORDS, SETTINGS="trial/scopenode.toml").stdout)

    services = stack["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    for name in "worker", "gpu-worker", "postgres", "redis":
        assert all(stack["networks"][network].get("internal") for network in services[name]["networks"])
    for name, value in services["node"]["environment"].items():
        monkeypatch.setenv(name, value)
    settings = Settings.load(stack["configs"]["settings"]["file"])
    orthanc, [destination] = json.loads(stack["configs"]["orthanc"]["content"]), settings.destinations
    assert (destination.ae_title, destination.host) == (orthanc["DicomAet"], "orthanc")
    assert orthanc["DicomModalities"]["scopenode"] == {
        "AET": settings.ae_title,
        "Host": "node",
        "Port": settings.port,
    }
    for name in "node", "worker", "gpu-worker":
        mounts = {volume["target"]: volume["source"] for volume in services[name]["volumes"]}
        assert mounts[str(settings.spool)] == "spool"


@pytest.mark.parametrize("chosen", [{}, {"SUBNET": "10.99.7"}])
def test_the_node_knows_its_host_by_the_gateways_address(chosen):
    stack = json.loads(compose(**PASSWORDS, **chosen).stdout)
    [network] = stack["networks"]["front"]["ipam"]["config"]
    assert ip_address(network["gateway"]) in ip_network(network["subnet"])
    assert network["gateway"].startswith(chosen.get("SUBNET", "172."))
    [entry] = stack["services"]["node"]["extra_hosts"]
    assert re.split("[=:]", entry) == ["docker-host", network["gateway"]]


def test_node_and_workers_get_the_hosts_time_zone_and_the_settings_group():
    stack = json.loads(compose(**PASSWORDS, TZ="", SETTINGS_GID="1234").stdout)
    for name in "node", "worker", "gpu-worker":
        service = stack["services"][name]
        files = {each["target"]: stack["configs"][each["source"]]["file"] for each in service["configs"]}
        assert files[service["environment"]["TZ"]] == "/etc/localtime"
        assert service["group_add"] == ["1234"]


@pytest.mark.parametrize("unit", ["node.service", "worker@0.service", "backup.service", "backup.timer"])
def test_the_units_are_valid_and_confined(tmp_path, unit):
    folder = shutil.copytree(DEPLOY / "systemd", tmp_path / "systemd")
    for file in folder.glob("*.service"):
        file.write_text(file.read_text().replace("/opt/scopenode/bin", str(BIN)))
    analyze, path = program("systemd-analyze"), folder / f"scopenode-{unit}"
    verified = run(analyze, "verify", path)
    assert verified.returncode == 0
    assert "scopenode" not in verified.stderr
    if unit.endswith("service"):  # Exposure of 2.0 at most, where an unconfined service has 9.6.
        assert run(analyze, "security", "--offline=true", "--threshold=20", path).returncode == 0


def test_the_alerts_fire_on_faults_alone():
    for check in (
        ("check", "config", DEPLOY / "prometheus/prometheus.yml"),
        ("test", "rules", ROOT / "tests/integration/deploy/alerts_test.yml"),
    ):
        checked = run(program("promtool"), *check)
        assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL"])
def test_the_metrics_tell_what_waits_and_for_how_long(tmp_path, request, database):
    settings = Settings(
        data_dir=tmp_path,
        database_url=request.getfixturevalue("postgresql_url") if database == "PostgreSQL" else None,
        destinations=[{"ae_title": "PACS", "host": "127.0.0.1", "port": 104}],
    )
    ledger, earlier = Ledger(settings, create=True), now() - timedelta(hours=1)
    ledger.open_spool()
    with ledger.write() as session:
        uc, _ = bundle_store.start_node(session, settings)
        patient = dict.fromkeys(["study_uid", "patient_id", "patient_name", "accession_number"], "SECRET")
        study = Study(**patient, route="uc", route_reason="", state=State.DELIVERING, closes_at=earlier)
        file = dict.fromkeys(["series_uid", "sop_class_uid", "sop_instance_uid", "sha256", "path"], "SECRET")
        session.add(study)
        patient = identity.register(session, study, Identity("SECRET"), bytes)
        report = Report(study=study, identity=patient, version=1, summary="")
        session.add(
            Delivery(result=Result(report=report, kind="SR", **file), destination="PACS", due_at=earlier)
        )
        session.flush()
        session.add(Job(study_id=study.id, pipeline="uc", due_at=earlier))
        beats = {
            "ready": (uc.title, now()),
            "dead": (uc.title, earlier),
            "idle": ("no model installed", now()),
        }
        for worker, (bundle, seen_at) in beats.items():
            session.add(Heartbeat(worker=worker, pipeline="uc", bundle=bundle, seen_at=seen_at))
        audit.record(session, "image.refused", "SECRET")

    page = generate_latest(Metrics(ledger, settings, list)).decode()

    ledger.engine.dispose()
    values = {
        " ".join([sample.name.removeprefix("scopenode_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    expected = {
        "studies delivering": 1,
        "backlog uc live": 1,
        "backlog uc bulk": 0,
        "backlog_age_seconds uc live": 3600,
        "workers uc": 1,
        "workers colposcopy": 0,
        "outbox PACS pending": 1,
        "outbox_age_seconds PACS": 3600,
        "recent_events image.refused": 1,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert 0 < values["disk_free_bytes spool"] < values["disk_size_bytes spool"]
    assert "SECRET" not in page
    linted = run(program("promtool"), "check", "metrics", input=page)
    assert linted.returncode == 0, linted.stderr
    served = set(re.findall(r"^scopenode_\w+", page, re.MULTILINE))
    assert set(re.findall(r"scopenode_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())) <= served
    assert set(re.findall(r"scopenode_\w+", (ROOT / "docs/operations.md").read_text())) == served
