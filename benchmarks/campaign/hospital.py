"""This module runs two sites that share one node, restarts what dies, and has the faults that strike them."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress

from redis import Redis, RedisError
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import AuditEvent, Delivery, Job, Result, Study
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import (
    BIN,
    embedded_worker,
    faulty_worker,
    free_port,
    program,
    wait_for,
    wait_for_port,
)

SITES = ["NORTH", "SOUTH"]


class Service:
    """A service is a program that is started again when it dies, as systemd would."""

    def __init__(self, name, command, folder, **options):
        self.name = name
        self.command = list(map(str, command))
        self.options = options
        self.log = folder / f"{name}.log"
        self.process = None
        self.down_until = 0

    def keep_running(self):
        if (self.process is None or self.process.poll() is not None) and time.monotonic() > self.down_until:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)

    def kill(self, seconds=0):
        self.down_until = time.monotonic() + seconds
        self.process.kill()


class Hospital:
    def __init__(self, stack, folder, shared, disk):
        self.folder = folder
        self.disk = disk
        self.shared = shared
        self.services = []
        self.ports = [free_port() for _ in range(1 + shared)]
        self.env = os.environ | faulty_worker(folder / "hang")
        self.env |= {"TCP_NODELAY": "1", "OMP_NUM_THREADS": "1", "SCOPENODE_SPOOL_DIR": str(disk / "spool")}
        self.env["SCOPENODE_DESTINATIONS"] = json.dumps(list(map(self.add_pacs, SITES)))
        if shared:
            self.add_servers_and_workers(stack)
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
            self.add(f"node {number}", [BIN / "scopenode", "serve", *flags])
        self.closing = threading.Event()
        supervisor = threading.Thread(target=self.supervise)
        supervisor.start()
        stack.callback(supervisor.join)
        stack.callback(self.closing.set)
        for port in self.ports:
            wait_for_port(port)
        url = self.env.get("SCOPENODE_DATABASE_URL")
        self.ledger = Ledger(Settings(data_dir=self.data_dirs[0], spool_dir=disk / "spool", database_url=url))
        self.spool = self.ledger.open_spool()
        stack.callback(self.ledger.engine.dispose)

    def add(self, name, command, **options):
        self.services.append(
            Service(name, command, self.folder, **{"env": self.env, "cwd": self.folder} | options)
        )

    def add_pacs(self, site):
        (self.folder / site).mkdir()
        port = free_port()
        self.add(f"PACS {site}", [program("storescp"), "+xa", "+B", "-od", self.folder / site, port])
        results = ["SR", "SEG", "overlay", "PDF"]
        return {
            "ae_title": site,
            "host": "127.0.0.1",
            "port": port,
            "allow_research": True,
            "results": results,
        }

    def add_servers_and_workers(self, stack):
        command, owner, url = stack.enter_context(servers.postgresql_cluster())
        self.redis_port = free_port()
        self.add("PostgreSQL", command, **owner)
        self.add(
            "Redis", [program("redis-server"), "--bind", "127.0.0.1", "--port", self.redis_port, "--save", ""]
        )
        self.env |= {
            "SCOPENODE_DATABASE_URL": url,
            "SCOPENODE_BROKER_URL": f"redis://127.0.0.1:{self.redis_port}",
        }
        for number in 1, 2:  # They know the spool by another path.
            (mount := self.folder / f"mount-{number}").symlink_to(self.disk)
            env = self.env | {"SCOPENODE_SPOOL_DIR": str(mount / "spool")}
            self.add(f"worker {number}", [BIN / "celery", "-A", "workers", "worker"], env=env)

    def named(self, kind):
        return [service for service in self.services if service.name.startswith(kind)]

    def supervise(self):
        while not self.closing.wait(0.2):
            for service in self.services:
                service.keep_running()
        for service in reversed(self.services):
            service.process.send_signal(signal.SIGINT if service.name == "PostgreSQL" else signal.SIGTERM)
            service.process.wait(60)

    def kills(self):
        kinds = ["node", "worker", *(["PostgreSQL", "Redis"] if self.shared else [])]
        return {
            f"{kind} killed": lambda dice, kind=kind: os.kill(self.process_of(kind, dice), signal.SIGKILL)
            for kind in kinds
        }

    def brief_faults(self):
        faults = {
            "PACS dropped out": lambda dice: dice.choice(self.named("PACS")).kill(dice.uniform(1, 4)),
            "spool unmounted": self.hide_spool,
            "result damaged": self.damage_result,
        }
        faults |= {"Redis emptied": self.empty_redis} if self.shared else {}
        return faults | ({"disk filled": self.fill_disk} if os.path.ismount(self.disk) else {})

    def hangs(self):
        """List the faults that make something hang. Each takes up to a minute to be noticed."""
        return {
            "worker hung on a read": self.hang_worker,
            "worker frozen in a transaction": self.freeze_worker,
        }

    def process_of(self, kind, dice=None):
        def running():
            if kind == "worker" and not self.shared:
                return embedded_worker(self.named("node")[0].process.pid)
            process = (dice.choice(self.named(kind)) if dice else self.named(kind)[0]).process
            return process.poll() is None and process.pid

        return wait_for(running)

    def hang_worker(self, _):
        (self.folder / "hang").touch()

    def freeze_worker(self, _):
        """Stop a worker again and again, until it is caught with the ledger's lock or time is up."""
        pid = self.process_of("worker")
        deadline = time.monotonic() + 15
        with suppress(ProcessLookupError):
            while True:
                os.kill(pid, signal.SIGSTOP)
                if (is_caught := self.is_locked()) or time.monotonic() > deadline:
                    break
                os.kill(pid, signal.SIGCONT)
                time.sleep(0.005)
            print(f"A worker is frozen {'inside' if is_caught else 'outside'} a transaction.", flush=True)
            if self.shared:  # No node watches it. It wakes once its transaction and its lease are long gone.
                time.sleep(30)
                os.kill(pid, signal.SIGCONT)

    def is_locked(self):
        with self.ledger.engine.connect() as connection:
            connection.detach()
            try:
                if self.shared:
                    connection.exec_driver_sql(
                        "SET lock_timeout = '700ms'; SELECT pg_advisory_xact_lock(11112)"
                    )
                else:
                    connection.exec_driver_sql("PRAGMA busy_timeout = 700")
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
            except SQLAlchemyError:
                return True
            connection.rollback()
            return False

    def hide_spool(self, dice):
        self.spool.root.rename(self.disk / "unmounted")
        time.sleep(dice.uniform(1, 3))
        (self.disk / "unmounted").rename(self.spool.root)

    def damage_result(self, dice):
        """Damage a result while both PACS are down, so that one is waiting to be sent."""
        for pacs in self.named("PACS"):
            pacs.kill(3)
        waiting = select(Result.path).join(Delivery).where(Delivery.state == "pending").limit(1)
        deadline = time.monotonic() + 3
        while not (path := self.ask(waiting)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if path:
            damage(self.spool.root / path, dice.random())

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

    def let_all_expire(self):
        for node in self.named("node"):
            node.options["env"] = self.env | {
                "SCOPENODE_PURGE_AFTER_DAYS": "0",
                "SCOPENODE_EXPIRE_AFTER_DAYS": "0",
            }
            node.process.terminate()
        wait_for(lambda: not self.ask(select(func.count()).where(~Study.purged)), 300)

    def ask(self, query):
        def answer():
            with suppress(SQLAlchemyError), self.ledger.read() as session:
                return [session.scalar(query)]

        return wait_for(answer)[0]

    def act(self, study_uid, action, **options):
        """Act on a study as an administrator, who tries again while the database or the spool is away."""

        def is_answered():
            try:
                with suppress(UserError), self.ledger.write() as session:
                    study = session.scalars(select(Study).filter_by(study_uid=study_uid)).one()
                    action(session, study, actor="campaign", **options)
            except SQLAlchemyError, OSError:
                return False
            return True

        wait_for(is_answered, 120)

    def unsettled(self):
        in_progress = select(func.count()).where(Study.state.in_(lifecycle.IN_PROGRESS))
        return self.ask(in_progress) + self.ask(select(func.count(Job.study_id)))

    def progress(self):
        return self.ask(select(func.max(AuditEvent.id)).where(AuditEvent.action == "study.delivered")) or 0


def damage(file, luck):
    """Delete a file, cut it, or give it another patient."""
    with suppress(OSError):
        if luck < 1 / 3:
            file.unlink()
        elif luck < 2 / 3:
            os.truncate(file, 400)
        else:
            with file.open("r+b") as content:
                content.seek(content.read(4096).index(b"P-"))
                content.write(b"X")
