"""This module times a running node. Each row yields its work, its target and what it measured."""

import os
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import inputs
from benchmarks.rig import QUIET_PERIOD
from models.runtime import Runtime
from tests.support.programs import ROOT, cpu_seconds, embedded_worker, family, memory_kib

TITLES = {
    "uc": "colonoscopies, 40 stills at 1080p",
    "colposcopy": "colposcopies, 6 stills at 3000 x 2000",
    "paper": "colposcopies, with the five `paper` networks",
}
STUDIES_PER_WORKER = {"uc": 2, "colposcopy": 4, "paper": 1}
ROUNDS = 3
"""The two sides take turns, since a machine's speed drifts."""


def backlog(rig, kind):
    # One process a core is the baseline's fastest way through a backlog.
    workers = Runtime.create("cpu").parallel_batches
    count = 1 if rig.small else workers * STUDIES_PER_WORKER[kind]
    studies = [inputs.study(kind, 2 if rig.small else None) for _ in range(count)]
    rounds = []
    for _ in range(1 if rig.small else ROUNDS):
        with rig.baseline(kind, workers) as port:
            plain = 3600 * count / rig.backlog(port, studies)
        with rig.scopenode(kind) as node:
            rounds.append((3600 * count / rig.backlog(node.port, studies), plain))
            memory = f"; worker {_worker_megabytes(node)} MB" if kind == "paper" else ""
    yield (
        f"Backlog of {TITLES[kind]}",
        "3x" if kind == "paper" else "5x",
        compared(rounds, "studies an hour") + memory,
    )


def outside_networks(rig):
    """Count the CPU time of a whole node whose encoders cost nothing, which is what bounds it on a GPU."""
    path = os.pathsep.join([str(Path(__file__).parent / "cached_encoders"), str(ROOT)])
    for kind in "uc", "colposcopy":
        count = 1 if rig.small else 240 // inputs.STILLS[kind]
        studies = [inputs.study(kind, 2 if rig.small else None) for _ in range(count)]
        with rig.scopenode(kind, PYTHONPATH=path) as node:
            rig.backlog(node.port, [inputs.study(kind, 6)])  # The encoders see every picture.
            before = _cpu_seconds(node)
            rig.backlog(node.port, studies)
            time.sleep(0.2)  # The last delivery is still being recorded.
            milliseconds = 1000 * (_cpu_seconds(node) - before) / sum(map(len, studies))
        yield (
            f"CPU time outside the encoders, from intake to delivery: one {kind} still",
            "",
            "{:.1f} ms: {:.1f} in the node, {:.1f} in the worker, {:.1f} building results".format(
                milliseconds.sum(), *milliseconds
            ),
        )


def wait(rig):
    for kind in "uc", "colposcopy":
        images = inputs.study(kind, 2 if rig.small else None)
        with rig.baseline(kind, workers=1) as port:  # With every core, which is its fastest for one study.
            plain = rig.wait_after(port, images)
        with rig.scopenode(kind) as node:
            ours = rig.wait_after(node.port, images)
        yield (
            f"Wait beyond the quiet period: {TITLES[kind]}",
            "10x shorter",
            f"{plain / ours:.1f}x: {ours:.2f} s against {plain:.2f} s",
        )


def video(rig):
    seconds = inputs.SCENE_SECONDS * 2 if rig.small else 60
    clips = [inputs.clip(seconds) for _ in range(1 if rig.small else ROUNDS)]
    with rig.scopenode("uc") as node:
        taken = median(rig.backlog(node.port, [[clip]]) for clip in clips)
    yield (
        f"{seconds} s of H.264 at 1080p, {len(clips[0].PixelData) / 1e6:.0f} MB",
        "10x real time",
        f"{seconds / taken:.1f}x: {taken:.1f} s, with a quiet period of {QUIET_PERIOD} s",
    )


def memory(rig):
    stills = 4 if rig.small else inputs.STILLS["uc"]
    peaks = []
    with rig.scopenode("uc") as node:
        rig.backlog(node.port, [inputs.study("colposcopy")])
        for count in stills, 10 * stills:
            rig.backlog(node.port, [inputs.study("uc", count)])
            peaks.append(_worker_megabytes(node))
        yield "Peak memory of the receiver", "200 MB", f"{_peak_megabytes(node.process.pid)} MB"
    yield (
        "Peak memory of a worker with both reference bundles",
        "2,000 MB",
        f"{peaks[0]} MB after a study of {stills} stills, {peaks[1]} MB after one of {10 * stills}",
    )


def compared(rounds, unit):
    """Describe the median round of our rate and theirs, and the range of the ratios."""
    rounds = sorted(rounds, key=lambda rates: rates[0] / rates[1])
    ratios = [ours / theirs for ours, theirs in rounds]
    (ours, theirs) = rounds[len(rounds) // 2]
    return (
        f"{ours / theirs:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}): {ours:.0f} {unit} against {theirs:.0f}"
    )


def _cpu_seconds(node):
    """Return the CPU time of a node's own processes, its worker, and the worker's subprocesses."""
    worker, *builders = family(embedded_worker(node.process.pid))
    own = set(family(node.process.pid)) - {worker, *builders}
    return np.array([sum(map(cpu_seconds, each)) for each in (own, [worker], builders)])


def _worker_megabytes(node):
    return sum(map(_peak_megabytes, family(embedded_worker(node.process.pid))))


def _peak_megabytes(pid):
    return memory_kib(pid) * 1024 // 10**6
