"""This program runs a seeded fault campaign.

Run it as `python -m benchmarks.faults [--set-up shared] [--studies N] [--kills N]`.

Two sites send and correct studies, while parts are killed or hang, a PACS drops out, files are damaged and
the disk fills. In the end everything expires. It exits 1 if a promise is broken.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks.campaign.hospital import Hospital
from benchmarks.campaign.promises import broken_after_expiry, broken_promises
from benchmarks.campaign.traffic import Traffic
from dicom_node.logs import protect_patient_data
from tests.support.programs import run, wait_for


def campaign(hospital, traffic, kills, seed):
    """Strike the hospital with faults. Return them, and the seconds from each to the next delivery."""
    dice = random.Random(seed)
    killing = hospital.kills()
    brief = hospital.brief_faults()
    hanging = hospital.hangs()
    plan = [list(killing)[n % len(killing)] for n in range(kills)]
    plan += list(brief) * max(kills // 10, 1) + list(hanging) * (kills // 20)
    dice.shuffle(plan)
    studies = len(traffic.plan)
    pauses = []
    with ThreadPoolExecutor() as sending, ExitStack() as stack:
        stack.callback(traffic.stop)
        sent = sending.submit(traffic.send_studies, range(studies))
        for step, fault in enumerate(plan):
            before = hospital.progress()
            traffic.released.release(studies * (step + 1) // len(plan) - studies * step // len(plan))
            started = time.monotonic()
            # The next fault waits for work to flow again, so that it strikes something.
            wait_for(lambda: hospital.progress() > before or is_idle(hospital, started), 180)  # noqa: B023
            pauses += [time.monotonic() - started] * bool(step)
            wait_for(lambda: hospital.unsettled() < 100, 600)
            time.sleep(dice.uniform(0, 0.5))
            (killing | brief | hanging)[fault](dice)
        sent.result()
    wait_for(lambda: not hospital.unsettled(), 600)
    return Counter(plan), pauses


def is_idle(hospital, since):
    """Tell whether the node has nothing to do. In a short run, all studies of a step may be held."""
    return time.monotonic() - since > 10 and not hospital.unsettled()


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
        traffic = Traffic(hospital, studies, seed)
        faults, pauses = campaign(hospital, traffic, kills, seed)
        broken, states = broken_promises(hospital, traffic)
        broken.update(broken_after_expiry(hospital))
    fates = Counter(fate for fate, *_ in traffic.plan)
    for name, counts in ("Faults", faults), ("Sent", fates), ("Studies", states), ("Broken promises", broken):
        print(f"{name}: {', '.join(f'{count} {kind}' for kind, count in sorted(counts.items()))}")
    print(f"Images acknowledged: {len(traffic.acknowledged)}")
    print(f"From a fault to a delivery: median {statistics.median(pauses):.1f} s, most {max(pauses):.1f} s")
    if broken.total():
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
