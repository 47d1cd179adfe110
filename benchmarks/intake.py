"""This module times intake against Orthanc. Each row yields its work, its target and what it measured."""

import os
import re
import subprocess
import time
from collections import defaultdict
from itertools import chain
from pathlib import Path

from sqlalchemy import func, select

from benchmarks import inputs
from benchmarks.rig import QUIET_PERIOD, storescu
from benchmarks.serving import ROUNDS, compared
from dicom_node.ledger.tables import Image
from tests.support import servers
from tests.support.programs import memory_kib, receiving_processes

STILLS = 400
TARGETS = {1: "1x an idle Orthanc", 8: "1x an idle Orthanc, and the goal is 2x"}
"""This maps each number of senders to its target."""


def intake(rig):
    """Time intake of studies that are held, so that nothing else runs, and of studies that are analysed.

    Each round has a new node, which has stopped before a new Orthanc gets the same files.
    """
    held = {senders: _files(rig, senders, held=True) for senders in TARGETS}
    analysed = {senders: _files(rig, senders, held=False) for senders in TARGETS}
    backlog = _files(rig, 1, held=False)
    rounds = defaultdict(list)
    memory = []
    for _ in range(1 if rig.small else ROUNDS):
        with rig.scopenode("uc") as node:
            ours = {("held", senders): images_per_second(node.port, held[senders]) for senders in TARGETS}
            assessed_before = _assessed(node)
            images_per_second(node.port, backlog)
            time.sleep(QUIET_PERIOD)  # From now on, results are built and delivered too.
            for senders, files in analysed.items():
                ours["analysed", senders] = images_per_second(node.port, files)
            assert _assessed(node) > assessed_before, "the worker has done nothing"
            memory.append(_memory(node))
        with servers.orthanc(rig.folder()) as orthanc:
            orthanc.call("/modalities/sender", {"AET": "PACS", "Host": "127.0.0.1", "Port": 1}, "PUT")
            for (state, senders), rate in ours.items():
                files = (held if state == "held" else analysed)[senders]
                rounds[state, senders].append((rate, images_per_second(orthanc.port, files)))
    for (state, senders), rates in rounds.items():
        work = f"Intake with fsync, 1080p stills from {senders} `storescu`, while studies are {state}"
        yield work, TARGETS[senders], compared(rates, "images/s")
    proportional, peak, processes = max(memory)
    yield (
        f"Memory of the node and its receivers, {processes} processes in all",
        "400 MB",
        f"{proportional} MB (PSS) after the load; their peaks of RSS add up to {peak} MB",
    )


def images_per_second(port, files):
    os.sync()  # Or the first fsync would pay for writing the inputs.
    # A virtual machine gets its memory on first use. That would slow whichever side filled the cache first.
    bytearray(b".") * sum(file.stat().st_size for file in chain.from_iterable(files))
    env = os.environ | {"TCP_NODELAY": "1"}
    start = time.perf_counter()
    senders = [subprocess.Popen(storescu(port, each), env=env) for each in files]
    assert {sender.wait() for sender in senders} == {0}
    return sum(map(len, files)) / (time.perf_counter() - start)


def _files(rig, senders, held):
    """Return each sender's files, in studies of about the usual size."""
    share = (16 if rig.small else STILLS) // senders
    count = max(share // inputs.STILLS["uc"], 1)
    files = []
    for _ in range(senders):
        studies = [inputs.study("uc", share // count) for _ in range(count)]
        if held:  # They then name no known examination.
            for image in chain.from_iterable(studies):
                del image.BodyPartExamined, image.StudyDescription
        files.append(rig.saved(studies))
    return files


def _assessed(node):
    with node.ledger.read() as session:
        return session.scalar(select(func.count(Image.assessment)))


def _memory(node):
    """Return the megabytes of PSS and of peak RSS, over all receiving processes, and their number."""
    pids = receiving_processes(node.process.pid)
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    proportional = sum(int(re.search(r"Pss:\s*(\d+) kB", rollup)[1]) for rollup in rollups)
    peak = sum(map(memory_kib, pids))
    return proportional * 1024 // 10**6, peak * 1024 // 10**6, len(pids)
