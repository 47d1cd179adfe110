"""Makes a worker hang on a read or crash in its decoder. Put this folder on the worker's PYTHONPATH.

It hangs on its next image if the file named by HANG_FLAG exists, which it removes. It crashes on each image
whose header has CRASH_MARK.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

CRASH_MARK = b"This one crashes the decoder"


def is_within(function):
    frame = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def interfere(event, arguments):
    if event != "open" or "/images/" not in str(arguments[0]) or is_within("has_mark"):
        return
    with suppress(FileNotFoundError):
        Path(os.environ["HANG_FLAG"]).unlink()
        threading.Event().wait()
    if is_within("pictures") and has_mark(arguments[0]):
        os.kill(os.getpid(), signal.SIGSEGV)


def has_mark(path):
    with Path(path).open("rb") as file:
        return CRASH_MARK in file.read(4096)


if "HANG_FLAG" in os.environ and any("workers" in argument for argument in sys.orig_argv):
    sys.addaudithook(interfere)
if "faketime" in os.environ.get("LD_PRELOAD", ""):  # Under libfaketime 0.9.10, Python's own sleep fails.
    time.sleep = lambda seconds: threading.Event().wait(seconds)
