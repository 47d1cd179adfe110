"""Finds and runs the real programs that the tests talk to."""

import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SHARED = ROOT.parent / "shared" / "data"
# In CI such a test runs all the same, and so fails.
needs_real_images = pytest.mark.skipif(
    not SHARED.is_dir() and not os.environ.get("CI"), reason=f"needs the public images in {SHARED}"
)

# pynetdicom installs commands with the same names as DCMTK's.
SEARCH_PATH = [folder for folder in os.get_exec_path() if Path(folder) != BIN]
SEARCH_PATH += ["/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]

_PORTS = iter(random.SystemRandom().sample(range(12000, 32000), 5000))


def program(name):
    """Skips the test where the program is missing, except in CI."""
    if path := shutil.which(name, path=os.pathsep.join(SEARCH_PATH)):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}; .ci/run lists the packages")
    return None


def run(*command, env=None, **options):
    environment = os.environ | {"TCP_NODELAY": "1"} | (env or {})
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="replace",
        env=environment,
        timeout=600,
        **options,
    )


@contextmanager
def background(*command, log, env=None, **options):
    environment = os.environ | {"TCP_NODELAY": "1"} | (env or {})
    with log.open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def children(pid):
    tasks = Path(f"/proc/{pid}/task")
    return [int(child) for path in tasks.glob("*/children") for child in path.read_text().split()]


def family(pid):
    """A process and all its descendants."""
    return [pid, *(each for child in children(pid) for each in family(child))]


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return True


def worker_processes(parent_pid):
    """The process IDs of a node's own worker, or of a worker's further processes."""
    with suppress(OSError):
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in children(parent_pid)}
        return [pid for pid, command in commands.items() if "workers.embedded" in command]
    return []


def embedded_worker(node_pid):
    """The worker's process ID, or None while it is being replaced."""
    return next(iter(worker_processes(node_pid)), None)


def receiving_processes(node_pid):
    """The process IDs of the node and its receiver processes."""
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in children(node_pid)}
    return [node_pid, *(pid for pid, command in commands.items() if "receiver_process" in command)]


def faulty_worker(hang_flag):
    """The variables with which a worker hangs and crashes as `faulty_worker/sitecustomize.py` says."""
    folders = [str(Path(__file__).parent / "faulty_worker"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(folders), "HANG_FLAG": str(hang_flag)}


def memory_kib(pid, measure="VmHWM"):
    """The peak, or with VmRSS what is resident now."""
    return int(re.search(rf"{measure}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1])


def free_port():
    """Below the ports that the system hands to clients, one of which could take it meanwhile."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def wait_for_port(port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listening)


def validation_errors(path):
    checked = run(program("dciodvfy"), path)
    errors = [line for line in checked.stderr.splitlines() if line.startswith("Error")]
    return errors or ([checked.stderr] if checked.returncode else [])
