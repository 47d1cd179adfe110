"""This module times intake against Orthanc. Each row yields its work, its target and what it measured."""

import os
import subprocess
import time

from benchmarks import inputs
from benchmarks.rig import storescu
from benchmarks.serving import ROUNDS, _compared
from tests.support import servers


def intake(rig):
    """Time intake alone.

    The stills name no known examination, so that they are held and nothing else runs.
    """
    with rig.scopenode("uc") as node, servers.orthanc(rig.folder()) as orthanc:
        orthanc.call("/modalities/sender", {"AET": "PACS", "Host": "127.0.0.1", "Port": 1}, "PUT")
        for senders in 1, 8:
            rounds = []
            for _ in range(1 if rig.small else ROUNDS):
                studies = [inputs.study("uc", (16 if rig.small else 400) // senders) for _ in range(senders)]
                for image in (image for images in studies for image in images):
                    del image.BodyPartExamined, image.StudyDescription
                files = [rig.saved([images]) for images in studies]
                rounds.append([images_per_second(port, files) for port in (node.port, orthanc.port)])
            yield (
                f"Intake with fsync, 1080p stills from {senders} `storescu`",
                "1x Orthanc",
                _compared(rounds, "images/s"),
            )


def images_per_second(port, files):
    os.sync()  # Or the first fsync would pay for writing the inputs.
    env = os.environ | {"TCP_NODELAY": "1"}
    start = time.perf_counter()
    senders = [subprocess.Popen(storescu(port, each), env=env) for each in files]
    assert {sender.wait() for sender in senders} == {0}
    return sum(map(len, files)) / (time.perf_counter() - start)
