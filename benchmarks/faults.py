"""A seeded fault campaign: `python -m benchmarks.faults [--set-up shared] [--studies N] [--kills N]`.

Studies flow while parts are killed, the PACS drops out and the disk fills. It exits 1 if a promise is broken.
"""

import hashlib
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from copy import deepcopy
from itertools import pairwise
from pathlib import Path

import click
from pydicom import dcmread
from redis import Redis, RedisError
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent, Image, Job, Study
from dicom_node.logs import protect_patient_data
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import BIN, children, free_port, program, run, wait_for, wait_for_port
from tests.support.studies import associate, cited, study

UNSETTLED = ["receiving", "analysing", "reported", "delivering"]
FATES = {"plain": 72, "late image": 10, "sent twice": 12, "two patients": 3, "unknown kind": 3}


class Service:
    """A program that is started again when it dies, as systemd would."""

    def __init__(self, name, command, folder, **options):
        self.name, self.command, self.options = name, list(map(str, command)), options
        self.log, self.process, self.down_until = folder / f"{name}.log", None, 0

    def keep_running(self):
        if (self.process is None or self.process.poll() is not None) and time.monotonic() > self.down_until:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)

    def kill(self, seconds=0):
        self.down_until = time.monotonic() + seconds
        self.process.kill()


class Hospital:
    def __init__(self, stack, folder, shared, disk):
        self.folder, self.disk, self.pacs = folder, disk, folder / "pacs"
        self.pacs.mkdir()
        self.ports, pacs_port, self.services = [free_port() for _ in range(1 + shared)], free_port(), []
        self.env = os.environ | {
            "TCP_NODELAY": "1",
            "OMP_NUM_THREADS": "1",
            "SCOPENODE_SPOOL_DIR": str(disk / "spool"),
        }
        self.add("PACS", [program("storescp"), "+xa", "+B", "-od", self.pacs, pacs_port])
        if shared:
            command, owner, url = stack.enter_context(servers.postgresql_cluster())
            self.redis_port = free_port()
            self.add("PostgreSQL", command, **owner)
            self.add(
                "Redis",
                [program("redis-server"), "--bind", "127.0.0.1", "--port", self.redis_port, "--save", ""],
            )
            self.env |= {
                "SCOPENODE_DATABASE_URL": url,
                "SCOPENODE_BROKER_URL": f"redis://127.0.0.1:{self.redis_port}",
            }
            for number in 1, 2:  # They know the spool by another path.
                (mount := folder / f"mount-{number}").symlink_to(disk)
                env = self.env | {"SCOPENODE_SPOOL_DIR": str(mount / "spool")}
                self.add(f"worker {number}", [BIN / "celery", "-A", "workers", "worker"], env=env)
        self.data_dirs = [disk / f"node-{port}" for port in self.ports]
        for number, (port, data_dir) in enumerate(zip(self.ports, self.data_dirs, strict=True), 1):
            flags = [
                "--port",
                port,
                "--http-port",
                free_port(),
                "--data-dir",
                data_dir,
                "--quiet-period",
                0.5,
            ]
            destination = ["--destination", f"PACS@127.0.0.1:{pacs_port}", "--allow-research"]
            self.add(f"node {number}", [BIN / "scopenode", "serve", *flags, *destination])
        self.closing = threading.Event()
        supervisor = threading.Thread(target=self.supervise)
        supervisor.start()
        stack.callback(supervisor.join)
        stack.callback(self.closing.set)
        for port in self.ports:
            wait_for_port(port)
        self.ledger = Ledger(
            Settings(data_dir=self.data_dirs[0], database_url=self.env.get("SCOPENODE_DATABASE_URL"))
        )
        stack.callback(self.ledger.engine.dispose)

    def add(self, name, command, **options):
        self.services.append(
            Service(name, command, self.folder, **{"env": self.env, "cwd": self.folder} | options)
        )

    def supervise(self):
        while not self.closing.wait(0.2):
            for service in self.services:
                service.keep_running()
        for service in reversed(self.services):
            service.process.send_signal(signal.SIGINT if service.name == "PostgreSQL" else signal.SIGTERM)
            service.process.wait(60)

    def faults(self):
        """Those that count as kills, and the others."""
        kills = {
            f"{each.name.split()[0]} killed": self.killer(each.name.split()[0]) for each in self.services[1:]
        }
        others = {"PACS dropped out": lambda dice: self.services[0].kill(dice.uniform(1, 4))}
        if "Redis killed" in kills:
            others["Redis emptied"] = self.empty_redis
        else:
            kills["worker killed"] = lambda _: os.kill(self.embedded_worker(), signal.SIGKILL)
        return kills, others | ({"disk filled": self.fill_disk} if os.path.ismount(self.disk) else {})

    def killer(self, kind):
        return lambda dice: dice.choice([each for each in self.services if each.name.startswith(kind)]).kill()

    def embedded_worker(self):
        def started():
            with suppress(OSError):
                return children(self.services[-1].process.pid)

        return wait_for(started)[0]

    def empty_redis(self, _):
        def emptied():
            with suppress(RedisError), Redis("127.0.0.1", self.redis_port) as redis:
                return redis.flushall()

        wait_for(emptied)

    def fill_disk(self, dice):
        with (self.disk / "filler").open("wb") as filler:
            deadline = time.monotonic() + dice.uniform(1, 3)
            while time.monotonic() < deadline:  # Again and again, since the node frees a little.
                with suppress(OSError):
                    os.posix_fallocate(
                        filler.fileno(), filler.seek(0, os.SEEK_END), shutil.disk_usage(self.disk).free
                    )
                time.sleep(0.01)
        (self.disk / "filler").unlink()

    def ask(self, query):
        def answer():
            with suppress(SQLAlchemyError), self.ledger.read() as session:
                return [session.scalar(query)]

        return wait_for(answer)[0]

    def unsettled(self):
        return self.ask(select(func.count()).where(Study.state.in_(UNSETTLED))) + self.ask(
            select(func.count(Job.study_id))
        )

    def progress(self):
        return self.ask(select(func.max(AuditEvent.id)).where(AuditEvent.action == "study.delivered")) or 0


class Traffic:
    """Sends as a PACS does: again and again, until each image is acknowledged."""

    def __init__(self, ports, count, seed):
        dice = random.Random(seed)
        self.ports, self.acknowledged, self.released = ports, {}, threading.Semaphore(0)
        self.plan = [
            (fate, dice.randint(2, 4), dice.random())
            for fate in dice.choices(list(FATES), FATES.values(), k=count)
        ]

    def send_studies(self, numbers):
        with ThreadPoolExecutor(4) as senders:
            list(senders.map(self.send_study, numbers))

    def send_study(self, number):
        self.released.acquire()
        fate, size, luck = self.plan[number]
        images = study(
            "uc" if luck < 0.85 else "colposcopy", [n == 0 for n in range(size)], PatientID=f"P{number}"
        )
        if fate == "two patients":
            images[-1].PatientID = "another"
        for image in images if fate == "unknown kind" else ():
            image.BodyPartExamined = image.StudyDescription = ""
        self.send(images[:-1] if fate == "late image" else images)
        if fate in ("late image", "sent twice"):
            time.sleep(2 * luck)
            self.send(deepcopy(images))

    def send(self, images):
        while images:
            association = associate(random.choice(self.ports), images)
            with suppress(RuntimeError):  # The association broke.
                while images and association.send_c_store(images[0]).get("Status") == 0:
                    image, *images = images
                    self.acknowledged[image.SOPInstanceUID] = image.StudyInstanceUID, image.PatientID
            association.release()
            time.sleep(0.3 if images else 0)


def broken_promises(hospital, acknowledged):
    in_pacs = defaultdict(list)
    for path in hospital.pacs.iterdir():
        result = dcmread(path, stop_before_pixels=True)
        in_pacs[result.StudyInstanceUID].append(result)
    broken, current = Counter(), {}
    with hospital.ledger.read() as session:
        studies = {each.study_uid: each for each in session.scalars(select(Study))}
        images = {each.sop_instance_uid: each for each in session.scalars(select(Image))}
        for uid, results in in_pacs.items():
            reports = [each for each in results if each.Modality == "SR"]
            replaced = {
                old
                for each in reports
                for item in each.get("PredecessorDocumentsSequence", [])
                for old in cited(item)
            }
            current[uid] = [each for each in reports if each.SOPInstanceUID not in replaced]
            broken["studies with two current reports"] += len(current[uid]) > 1
            for result in results:
                sources = {acknowledged[each] for each in cited(result) - replaced}
                broken["results that mix patients"] += not sources <= {(uid, result.PatientID)}
        for each in studies.values():
            broken["inputs with two sets of UIDs"] += sum(
                a.input_sha256 == b.input_sha256 for a, b in pairwise(each.reports)
            )
            owed = {result.sop_instance_uid for report in each.reports[-1:] for result in report.results}
            arrived = {result.SOPInstanceUID for result in in_pacs[each.study_uid]}
            broken["delivered results that the PACS lacks"] += (
                len(owed - arrived) if each.state == "delivered" else 0
            )
    for image_uid, (study_uid, _) in acknowledged.items():
        image, filed = images.get(image_uid), studies.get(study_uid)
        file = hospital.disk / "spool" / (image.path if image else "none")
        whole = file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == image.sha256
        reported = any(image_uid in cited(report) for report in current.get(study_uid, []))
        explained = filed and filed.state in ("held", "failed") and filed.reason
        broken["acknowledged images lost"] += not (whole and (reported or explained))
    for data_dir in hospital.data_dirs:
        verified = run(BIN / "scopenode", "audit", "verify", "--data-dir", data_dir, env=hospital.env)
        broken["breaks in the audit chain"] += verified.returncode != 0
    return broken, Counter(str(each.state) for each in studies.values())


def campaign(hospital, traffic, kills, seed):
    dice, (killing, others) = random.Random(seed), hospital.faults()
    plan = [list(killing)[n % len(killing)] for n in range(kills)] + list(others) * max(kills // 10, 1)
    dice.shuffle(plan)
    pauses, studies = [], len(traffic.plan)
    with ThreadPoolExecutor() as aside:
        sent = aside.submit(traffic.send_studies, range(studies))
        for step, fault in enumerate(plan):
            before = hospital.progress()
            traffic.released.release(studies * (step + 1) // len(plan) - studies * step // len(plan))
            started = time.monotonic()
            # The next fault waits for work to flow again, so that it strikes something.
            wait_for(lambda: hospital.progress() > before, 180)  # noqa: B023
            pauses += [time.monotonic() - started] * bool(step)
            wait_for(lambda: hospital.unsettled() < 100, 600)
            time.sleep(dice.uniform(0, 0.5))
            (killing | others)[fault](dice)
        sent.result()
    wait_for(lambda: not hospital.unsettled(), 600)
    return Counter(plan), pauses


@click.command()
@click.option("--set-up", type=click.Choice(["embedded", "shared"]), default="embedded")
@click.option("--studies", default=1000)
@click.option("--kills", default=100)
@click.option("--seed", default=1)
def main(set_up, studies, kills, seed):
    may_mount = os.geteuid() == 0
    if may_mount and not os.environ.get("OWN_MOUNTS"):  # So that the small disk goes with this process.
        os.execvpe("unshare", ["unshare", "--mount", *sys.orig_argv], os.environ | {"OWN_MOUNTS": "1"})
    protect_patient_data()
    folder = Path(tempfile.mkdtemp(prefix="faults-"))
    with ExitStack() as stack:
        (disk := folder / "disk").mkdir()
        if may_mount:
            run("mount", "-t", "tmpfs", "-o", f"size={400 + studies}m", "disk", disk, check=True)
            stack.callback(run, "umount", disk)
        print(
            f"Logs are in {folder}." + ("" if may_mount else " Only root can mount a disk to fill."),
            flush=True,
        )
        hospital = Hospital(stack, folder, set_up == "shared", disk)
        traffic = Traffic(hospital.ports, studies, seed)
        faults, pauses = campaign(hospital, traffic, kills, seed)
        broken, states = broken_promises(hospital, traffic.acknowledged)
    for name, counts in ("Faults", faults), ("Studies", states), ("Broken promises", broken):
        print(f"{name}: {', '.join(f'{count} {kind}' for kind, count in sorted(counts.items()))}")
    print(f"Images acknowledged: {len(traffic.acknowledged)}")
    print(f"From a fault to a delivery: median {statistics.median(pauses):.1f} s, most {max(pauses):.1f} s")
    if broken.total():
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
