"""Times the commands as users run them, on generated images. Run `python -m benchmarks.commands`."""

import tempfile
import time
from pathlib import Path

import cv2

from tests.support import servers
from tests.support.programs import BIN, free_port, program, run
from tests.support.studies import picture, save
from training.wrapping import as_study

STUDIES = {"uc": (40, (1920, 1080)), "colposcopy": (6, (3000, 2000))}


def seconds(*command):
    start = time.perf_counter()
    run(*command, check=True)
    return time.perf_counter() - start


def write_study(folder, pipeline, times=1):
    count, size = STUDIES[pipeline]
    stills = [cv2.resize(picture(pipeline, seed == 0, seed).pixels, size) for seed in range(3)]
    save(as_study((stills[index % 3] for index in range(count * times)), pipeline), folder)
    return folder


def intake(folder):
    """The stills name no known examination, so that they are held and nothing but intake runs."""
    images = write_study(folder / "intake", "uc", times=10)
    erase = ["-e", "BodyPartExamined", "-e", "StudyDescription"]
    run(program("dcmodify"), "-nb", *erase, *images.iterdir(), check=True)
    send = [program("storescu"), "-xy", "-R", "+sd", "-aet", "PACS", "-aec", "SCOPENODE", "127.0.0.1"]
    peer = ["--destination", f"PACS@127.0.0.1:{free_port()}"]
    with servers.orthanc(folder) as pacs, servers.node(folder, *peer) as node:
        pacs.call("/modalities/sender", {"AET": "PACS", "Host": "127.0.0.1", "Port": 1}, "PUT")
        servers.wait_for(lambda: "worker is ready" in node.log.read_text())
        ours, theirs = (400 / seconds(*send, port, images) for port in (node.port, pacs.port))
    print(f"Intake: {ours:.0f} images/s, {ours / theirs:.2f} times Orthanc's {theirs:.0f}")


def main(folder):
    intake(folder)
    data = ["--data-dir", folder / "node"]
    for command in ["--help"], ["models", "list"], ["status", *data], ["audit", "verify", *data]:
        print(f"{command[0]}: {min(seconds(BIN / 'scopenode', *command) for _ in range(3)):.2f} s")
    for pipeline, (count, _) in STUDIES.items():
        studies = [write_study(folder / f"{pipeline}-{times}", pipeline, times) for times in (1, 10)]
        analyze = [BIN / "scopenode", "analyze", "--out", folder / "out"]
        usual, tenfold = (seconds(*analyze, each) for each in studies)
        print(f"analyze {count} {pipeline} stills: {usual:.1f} s; tenfold, {tenfold / usual:.1f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
