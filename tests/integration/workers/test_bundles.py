"""Installing, activating and shadowing bundles, while workers run."""

import shutil
from zipfile import ZipFile

import pytest
from pydicom import dcmread
from safetensors.torch import load_file, save_file

from dicom_node.ledger.registry import bundle_store, shadow
from dicom_node.ledger.tables import Image, Report, Result
from dicom_node.settings import Settings
from models.card import CARD_FILE, WEIGHTS_FILE, Bundle, file_sha256
from models.plugins import reference_folder
from tests.support.consoles import Console
from tests.support.sites import Site, variant
from tests.support.studies import study
from workers.worker import Worker

REFERENCE = Bundle.open(reference_folder("uc"))


@pytest.fixture
def site(scopenode, tmp_path):
    return Site(scopenode, tmp_path / "node")


@pytest.fixture
def candidate(site, tmp_path):
    site.run("models", "install", variant(tmp_path / "candidate"))
    return Bundle.open(tmp_path / "candidate")


def with_weights(folder, change):
    before, weights = file_sha256(folder / WEIGHTS_FILE), load_file(folder / WEIGHTS_FILE)
    change(weights)
    save_file(weights, folder / WEIGHTS_FILE)
    card = (folder / CARD_FILE).read_text()
    (folder / CARD_FILE).write_text(card.replace(before, file_sha256(folder / WEIGHTS_FILE)))
    return folder


def test_a_running_worker_follows_activation_and_roll_back(site, candidate):
    shutil.rmtree(candidate.folder)
    for command in ["list"], ["activate", "uc-site"], ["rollback", "uc"]:
        site.run("models", *command)
        site.report(study(positives=[True]))

    used = [checksum for (checksum,) in site.rows(Report.bundle_checksum)]
    assert used == [REFERENCE.checksum, candidate.checksum, REFERENCE.checksum]
    changes = [(each["action"], each["bundle"]) for each in site.events("bundle.") if "replaces" in each]
    assert changes == [("bundle.activated", "uc-site 1"), ("bundle.rolled_back", "uc-reference 2")]
    assert "no earlier bundle" in site.refusal("models", "rollback", "uc")


def test_an_activation_while_the_report_is_written_leaves_no_trace_of_the_old_bundle(
    site, candidate, monkeypatch
):
    analyst = site.worker.analyst("uc")
    conclude = analyst.conclude

    def interrupted(*arguments):
        site.run("models", "activate", candidate.checksum[:8])
        return conclude(*arguments)

    monkeypatch.setattr(analyst, "conclude", interrupted)
    site.report(study())

    assert site.rows(Report.version, Report.bundle_checksum) == [(1, candidate.checksum)]
    assert site.rows(Image.bundle_checksum) == [(candidate.checksum,)] * 2


def test_workers_with_differing_settings_use_the_nodes_bundle_and_redo_nothing(site, tmp_path):
    nodes = Settings(data_dir=site.data_dir, bundles={"uc": variant(tmp_path / "nodes")})
    other = Worker(Settings(data_dir=site.data_dir, bundles={"uc": variant(tmp_path / "other", "other")}))
    other.analyst("uc")  # It started before the node.
    with site.ledger.write() as session:
        bundle_store.start_node(session, nodes)

    for image, worker in zip(study(positives=[True] * 3), [other, site.worker, other], strict=True):
        site.receive([image], close=False)
        assert worker.work("uc")
    site.report([])

    assert [each["bundle"] for each in site.events("inference")] == ["uc-site 1"] * 3
    assert len(site.rows(Report.id)) == 1


def test_a_worker_elsewhere_needs_only_the_database_and_the_spool(
    scopenode, postgresql_url, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCOPENODE_DATABASE_URL", postgresql_url)
    site = Site(scopenode, tmp_path / "node")
    site.run("models", "install", variant(tmp_path / "candidate"))
    site.run("models", "activate", "uc-site:1")
    site.run("models", "shadow", "uc-reference")
    shutil.rmtree(tmp_path / "candidate")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    (tmp_path / "mount").symlink_to(site.data_dir / "spool")
    remote = Site(scopenode, tmp_path / "remote", spool_dir=tmp_path / "mount")
    remote.report(study(positives=[True] * 4))

    assert "Active inflammation seen" in site.rows(Report.summary)[0][0]
    assert [each["bundle"] for each in site.events("inference")] == ["uc-site 1"] * 4
    assert {each["precision"] for each in site.events("inference")} == {remote.worker.analyst("uc").precision}
    assert "Studies compared: 1, with a different answer: 0" in site.run("models", "show", "uc-reference")


def test_a_worker_without_the_backbone_leaves_studies_to_one_that_has_it(site, tmp_path, monkeypatch):
    first, second = study()
    site.receive([first], close=False)
    site.worker.work("uc")
    site.worker.beat(["uc"])
    site.receive([second])
    lacking = Worker(site.worker.settings)

    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
        lacking.work("uc")
        assert not lacking.work("uc")
        assert site.worker.work("uc")
        assert [each["bundle"] for each in site.events("inference")] == ["uc-reference 2"] * 2

        site.worker.beat([])
        site.receive(study(positives=[True]))
        lacking.work("uc")
    assert site.rows(Report.bundle_checksum) == [(REFERENCE.checksum,), (None,)]


def test_a_bundle_edited_in_the_spool_assesses_nothing_until_it_is_installed_again(site, candidate):
    site.run("models", "activate", "uc-site")
    card = bundle_store.folder(site.data_dir / "spool", candidate.checksum) / CARD_FILE
    card.write_text(card.read_text().replace("cannot", "can"))
    site.report(study(positives=[True]))
    site.run("models", "install", candidate.folder)
    site.report(study(positives=[True]))

    assert site.rows(Report.bundle_checksum) == [(None,), (candidate.checksum,)]


def test_a_candidate_in_shadow_is_compared_and_reports_nothing(site, tmp_path):
    def alarmist(weights):
        weights["classifier.calibration.intercept"] += 100

    site.run("models", "install", with_weights(variant(tmp_path / "candidate"), alarmist))
    site.report(study(positives=[True] * 4))
    assert "on 1 earlier" in site.run("models", "shadow", "uc-site", "--past", 10)
    site.report(study(positives=[False] * 4))

    shown = site.run("models", "show", "uc-site")
    assert "Studies compared: 2, with a different answer: 1" in shown
    assert "both assessed: 8 of 8, with the same call: 50%" in shown
    assert "Study 2\n    active: No active inflammation" in shown
    assert site.rows(Report.bundle_checksum) == [(REFERENCE.checksum,)] * 2
    assert site.rows(Image.bundle_checksum) == [(REFERENCE.checksum,)] * 8
    results = [site.worker.spool.root / path for (path,) in site.rows(Result.path)]
    assert set(results) == set((site.worker.spool.root / "results").iterdir())
    assert not any("uc-site" in str(dcmread(path)) for path in results)

    site.run("models", "shadow", "uc", "--stop")
    site.report(study(positives=[False]))
    assert "Studies compared: 2," in site.run("models", "show", "uc-site")

    site.run("models", "install", variant(tmp_path / "third", name="uc-third"))
    site.run("models", "activate", "uc-third")
    opponent = REFERENCE.card.title
    assert f"Against {opponent}, which is no longer active" in site.run("models", "show", "uc-site")
    with Console(site.data_dir) as console:
        page = console.program("viewer").get("/models").text
    assert f"against {opponent}, which is no longer active" in page


def test_live_work_goes_before_the_shadow_whose_failure_harms_nothing(site, candidate, monkeypatch):
    site.run("models", "shadow", "uc-site")
    monkeypatch.setattr(site.worker.models.analyst("uc", candidate.checksum), "assess", None)
    for _ in range(2):
        site.receive(study(positives=[True]))
        site.worker.work("uc")
    with site.ledger.read() as session:
        assert len(shadow.due(session, "uc", limit=9)) == len(site.rows(Report.id)) == 2

    site.report([])
    assert "not compared: 2 (the analysis failed (TypeError))" in site.run("models", "show", "uc-site")


def test_an_export_installs_without_internet_and_names_no_patient(scopenode, site, tmp_path, monkeypatch):
    folder, archive = variant(tmp_path / "trained"), tmp_path / "uc.zip"
    (folder / "patients.txt").write_text("4711\n")
    site.run("models", "install", folder)
    site.run("models", "export", "uc-site", "--out", archive)
    [backbone] = REFERENCE.card.backbones
    with ZipFile(archive) as packed:
        assert packed.namelist() == [CARD_FILE, WEIGHTS_FILE, f"backbones/{backbone.path.name}"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    monkeypatch.setattr("models.install.hf_hub_download", None)
    assert scopenode("models", "install", archive, "--data-dir", tmp_path / "offline").exit_code == 0
    assert file_sha256(backbone.path) == backbone.sha256
    listed = scopenode("models", "list", "--data-dir", tmp_path / "offline").stdout
    assert f"uc-site 1 [{Bundle.open(folder).checksum[:12]}], installed, for research use" in listed


def test_what_cannot_serve_is_not_installed(site, candidate, tmp_path):
    zipped = shutil.make_archive(tmp_path / "whole", "zip", tmp_path, "candidate")
    assert "uc-site 1 is installed" in site.run("models", "install", zipped)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "whole.zip").read_bytes()[:-100])
    with ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("../notes.txt", "")
    unfit = with_weights(variant(tmp_path / "unfit", version="2"), lambda weights: weights.popitem())

    for source, message in {
        tmp_path / "cut.zip": "no intact ZIP file",
        tmp_path / "other.zip": "must hold one card.json",
        tmp_path / "nowhere": "is no folder or file",
        unfit: "do not fit its networks",
        variant(tmp_path / "namesake", patients=1): "Another bundle is installed as uc-site 1",
    }.items():
        assert message in site.refusal("models", "install", source)
    assert len(site.events("bundle.installed")) == 3  # With the two references.

    site.run("models", "install", variant(tmp_path / "second", version="2"))
    assert "fits several bundles" in site.refusal("models", "activate", "uc-site")


def test_a_node_with_a_broker_shares_the_references_backbone(site):
    with site.ledger.write() as session:
        bundle_store.start_node(session, Settings(data_dir=site.data_dir, broker_url="redis://unused"))
    [backbone] = REFERENCE.card.backbones
    assert (
        file_sha256(bundle_store.backbones(site.data_dir / "spool") / backbone.path.name) == backbone.sha256
    )
