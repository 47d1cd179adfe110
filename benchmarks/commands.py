"""This module times commands as users run them, at the usual size and at ten times that."""

import time

from benchmarks import inputs
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import BIN, run, wait_for
from tests.support.sites import Site


def seconds(*arguments):
    start = time.perf_counter()
    run(BIN / "scopenode", *arguments, check=True)
    return time.perf_counter() - start


def commands(rig):
    def growth(work, usual, arguments):
        """Time a command at both sizes.

        `arguments` prepares an input of some size, and returns the command.
        """
        usual = max(usual // 20, 1) if rig.small else usual
        once, tenfold = (seconds(*arguments(size)) for size in (usual, 10 * usual))
        measured = f"{once:.1f} s; {tenfold / once:.1f}x as long for ten times the size"
        return work.format(f"{usual:,}"), "10x at most", measured

    def analyze(kind):
        return lambda stills: [
            "analyze",
            rig.saved([inputs.study(kind, stills)])[0].parent,
            "--out",
            rig.folder(),
        ]

    cases = rig.folder()

    def generate(patients):
        return [
            "dataset",
            "generate",
            "colposcopy",
            "--patients",
            patients,
            "--rows",
            300,
            "--out",
            cases / str(patients),
        ]

    def evaluate(patients):
        return ["evaluate", "colposcopy", "--data", cases / str(patients), "--out", rig.folder()]

    def export(count):
        site = Site(None, rig.folder())
        for _ in range(count):
            site.report(inputs.study("uc", 2))
        return ["dataset", "export", "uc", "--data-dir", site.data_dir, "--out", rig.folder()]

    def verify(events):
        settings = Settings(data_dir=rig.folder())
        with Ledger(settings, create=True).write() as session:
            for _ in range(events):
                audit.record(session, "inference", "1.2.3", input_sha256=audit.GENESIS)
        return ["audit", "verify", "--data-dir", settings.data_dir]

    yield growth("`analyze`, {} colonoscopy stills", 40, analyze("uc"))
    yield growth("`analyze`, {} colposcopy stills", 6, analyze("colposcopy"))
    yield growth("`dataset generate`, {} colposcopies", 10, generate)
    yield growth(
        "`dataset check`, the same {}", 10, lambda patients: ["dataset", "check", cases / str(patients)]
    )
    yield growth("`evaluate`, the same {}", 10, evaluate)
    yield growth("`dataset export`, {} studies of 2 stills", 10, export)
    yield growth("`audit verify`, {} events", 5000, verify)


def start_up(rig):
    start = time.perf_counter()
    with servers.node(rig.folder()) as node:
        listening = time.perf_counter() - start
        wait_for(lambda: "worker is ready" in node.log.read_text())
        ready = time.perf_counter() - start
        status = min(seconds("status", "--data-dir", node.data_dir) for _ in range(3))
    yield "`serve`, from start", "", f"{listening:.1f} s to listen, {ready:.1f} s to load both models"
    yield "`--help`, `status`", "", f"{min(seconds('--help') for _ in range(3)):.2f} s, {status:.2f} s"
