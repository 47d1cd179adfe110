"""This module has a PACS with a stopwatch, and starts the two nodes that it times."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from pydicom.uid import ComprehensiveSRStorage
from pynetdicom import ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.status import Status

from benchmarks import inputs
from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from dicom_node.results.encoder import FORMATS
from models.plugins import reference_folder
from tests.support import servers
from tests.support.plain import untrained_paper_bundle
from tests.support.programs import (
    BIN,
    ROOT,
    background,
    embedded_worker,
    free_port,
    program,
    run,
    wait_for,
    wait_for_port,
    worker_processes,
)
from tests.support.studies import associate, save

QUIET_PERIOD = 2
CORES = torch.get_num_threads()
PATIENCE = 900
FAULT = re.compile("Traceback|ERROR")


class Pacs:
    """This PACS notes when each study's report arrives. Both nodes send that last."""

    def __init__(self):
        self.reports = {}
        self.log = None
        self.entity = application_entity("PACS")
        for _, sop_class, _ in FORMATS.values():  # With every class, pynetdicom takes 70 ms to answer a call.
            self.entity.add_supported_context(sop_class, ALL_TRANSFER_SYNTAXES)
        handlers = [CONNECTION_HANDLER, (evt.EVT_C_STORE, self._store)]
        server = self.entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        self.port = server.server_address[1]

    def _store(self, event):
        if event.request.AffectedSOPClassUID == ComprehensiveSRStorage:
            self.reports[event.dataset.StudyInstanceUID] = time.perf_counter(), event.dataset
        return Status.SUCCESS

    def last_report(self, studies):
        """Return when the last report came.

        A node that declined an image did less work, so that is an error.
        """
        uids = [images[0].StudyInstanceUID for images in studies]
        wait_for(lambda: self.reports.keys() >= set(uids) or FAULT.search(self.log.read_text()), PATIENCE)
        assert self.reports.keys() >= set(uids), self.log.read_text()
        times, reports = zip(*map(self.reports.pop, uids), strict=True)
        for images, report in zip(studies, reports, strict=True):
            assessed = sum(
                each.keyword == "GraphicType" and each.value == "POLYLINE" for each in report.iterall()
            )
            assert assessed >= len(images), "an image was not assessed"
        return max(times)


@dataclass
class Rig:
    """A rig starts nodes in scratch folders, and times studies through them."""

    scratch: Path
    pacs: Pacs
    small: bool
    """A small rig uses sizes that only show that the benchmark works."""

    def folder(self):
        return Path(mkdtemp(dir=self.scratch))

    def saved(self, studies):
        folder = self.folder()
        return [path for images in studies for path in save(images, folder)]

    def bundle(self, kind):
        return self._paper_bundle if kind == "paper" else reference_folder(kind)

    @cached_property
    def _paper_bundle(self):
        run(BIN / "scopenode", "models", "install", "resnet50.a1_in1k", check=True)
        return untrained_paper_bundle(self.folder()).folder

    @contextmanager
    def scopenode(self, kind, gpu=False, **variables):
        """Run `scopenode serve` with its defaults, warmed up."""
        flags = ["--destination", f"PACS@127.0.0.1:{self.pacs.port}", "--allow-research"]
        bundles = json.dumps({inputs.pipeline_of(kind): str(self.bundle(kind))})
        env = _device(gpu) | {"SCOPENODE_BUNDLES": bundles} | variables
        with servers.node(self.folder(), *flags, "--quiet-period", QUIET_PERIOD, env=env) as node:
            self.pacs.log = node.log
            self.backlog(node.port, [inputs.study(kind, 2)])
            further = worker_processes(embedded_worker(node.process.pid))
            wait_for(lambda: node.log.read_text().count("A worker is ready") > len(further))
            if further:  # Each should have seen a study.
                self.backlog(node.port, [inputs.study(kind, 6) for _ in range(8 * len(further))])
            yield node

    @contextmanager
    def baseline(self, kind, workers, gpu=False):
        """Run the plain node, and yield its port once it is warmed up. Its workers share the cores out."""
        folder = self.folder()
        port = free_port()
        with servers.redis(folder) as broker, ExitStack() as running:
            settings = {
                "broker": broker,
                "port": port,
                "pacs_port": self.pacs.port,
                "quiet_period": QUIET_PERIOD,
            }
            settings |= {"folder": str(folder), "bundle": str(self.bundle(kind))}
            env = _device(gpu) | {
                "PLAIN_NODE": json.dumps(settings),
                "OMP_NUM_THREADS": str(CORES // workers),
            }
            worker = ["celery", "-A", "benchmarks.plain_node", "worker", "--pool", "solo", "--without-mingle"]
            for command in ["benchmarks.plain_node"], *([*worker, "-n", f"w{n}"] for n in range(workers)):
                running.enter_context(
                    background(sys.executable, "-m", *command, log=folder / "log", env=env, cwd=ROOT)
                )
            self.pacs.log = folder / "log"
            wait_for_port(port)
            wait_for(lambda: len(list(folder.glob("ready-*"))) == workers, PATIENCE)
            self.backlog(port, [inputs.study(kind, 1) for _ in range(workers)])
            yield port

    def backlog(self, port, studies, senders=1):
        """Return the seconds from the first byte sent to the last result stored."""
        proposal = "-xn" if "NumberOfFrames" in studies[0][0] else "-xy"
        with TemporaryDirectory(dir=self.scratch) as folder, ThreadPoolExecutor(senders) as pool:
            shares = [chain.from_iterable(studies[number::senders]) for number in range(senders)]
            files = [save(list(share), Path(folder, str(number))) for number, share in enumerate(shares)]
            os.sync()  # Or the first fsync would pay for writing the inputs.
            start = time.perf_counter()
            list(pool.map(lambda each: run(*storescu(port, each, proposal), check=True), files))
            return self.pacs.last_report(studies) - start

    def wait_after(self, port, images):
        """Return the seconds beyond the quiet period, for a study that is sent at one image a second."""
        association = associate(port, images)
        start = time.perf_counter()
        for second, image in enumerate(images):
            time.sleep(max(start + second - time.perf_counter(), 0))
            assert association.send_c_store(image).Status == Status.SUCCESS
        sent = time.perf_counter()
        association.release()
        return self.pacs.last_report([images]) - sent - QUIET_PERIOD


def storescu(port, files, proposal="-xy"):
    titles = ["-aet", "PACS", "-aec", "SCOPENODE"]
    return [program("storescu"), proposal, "-R", *titles, "127.0.0.1", str(port), *map(str, files)]


def _device(gpu):
    return {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
