"""OHIF in Chromium, served with the files in deploy/ohif."""

import os
import re
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image
from platformdirs import user_cache_path
from playwright.sync_api import Page, sync_playwright

from tests.support.programs import ROOT, background, free_port, program, run, wait_for_port
from tests.support.servers import Orthanc

DEPLOY = ROOT / "deploy/ohif"
CHROMIUM = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def ohif_release():
    """The one that the container file installs, fetched once into the user's cache."""
    [package] = re.findall(r"@ohif/app@[\d.]+", (DEPLOY / "Dockerfile").read_text())
    folder = user_cache_path("scopenode-tests", ensure_exists=True) / f"ohif-{package.rpartition('@')[2]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            name = run(program("npm"), "pack", "--silent", package, cwd=scratch, check=True).stdout.strip()
            with tarfile.open(f"{scratch}/{name}") as archive:
                archive.extractall(
                    scratch, (each for each in archive if ".map" not in each.name), filter="data"
                )
            os.renames(f"{scratch}/package/dist", folder)
    return folder


@contextmanager
def nginx(folder, orthanc):
    port = free_port()
    server = (
        (DEPLOY / "nginx.conf")
        .read_text()
        .replace("listen 8080;", f"listen 127.0.0.1:{port}; location = /app-config.js {{ root {DEPLOY}; }}")
        .replace("/usr/share/nginx/html", str(ohif_release()))
        .replace("orthanc:8042", f"127.0.0.1:{orthanc.http_port}")
    )
    scratch = (f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        f"http {{ include /etc/nginx/mime.types; access_log off; {' '.join(scratch)} {server} }}"
    )
    with background(program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf", log=folder / "nginx.log"):
        wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


@dataclass
class Viewer:
    page: Page
    address: str
    orthanc: Orthanc

    def open(self, result):
        series = (
            f"StudyInstanceUIDs={result.StudyInstanceUID}&initialSeriesInstanceUID={result.SeriesInstanceUID}"
        )
        self.page.goto(f"{self.address}/viewer?{series}")

    @property
    def canvas(self):
        return self.page.locator("[data-cy=viewport-pane] canvas.cornerstone-canvas").bounding_box()

    def screenshot(self):
        """The canvas, with whatever is drawn over it."""
        return np.asarray(Image.open(BytesIO(self.page.screenshot(clip=self.canvas))).convert("RGB")).astype(
            int
        )


@contextmanager
def ohif(folder, orthanc):
    with nginx(folder, orthanc) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=CHROMIUM)
        page = browser.new_page(viewport={"width": 1200, "height": 700})
        page.set_default_timeout(90_000)
        yield Viewer(page, address, orthanc)
        browser.close()
