"""This program measures every speed target, and prints the table of docs/speed.md.

Run it as `python -m benchmarks.speed`.
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import click

from benchmarks import commands, features, gpu, intake, learning, room, serving, stages
from benchmarks.rig import CORES, Pacs, Rig
from models.runtime import Runtime

ROWS = {
    **{kind: partial(serving.backlog, kind=kind) for kind in serving.TITLES},
    "outside-networks": serving.outside_networks,
    "wait": serving.wait,
    "room": room.room,
    "video": serving.video,
    "intake": intake.intake,
    "gpu": gpu.backlogs,
    "training": learning.training,
    "memory": serving.memory,
    "commands": commands.commands,
    "features": features.features,
    "start-up": commands.start_up,
    "stages": stages.stages,
}


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--small", is_flag=True, help="Only check that it works. The figures then mean nothing.")
def main(rows, small):
    """Measure ROWS, or all of them. The machine should be idle."""
    runtime = Runtime.create()
    print(f"Cores: {CORES}. Precision: {runtime.precision_name} on {runtime.device}.\n")
    print("| Work | Target | Measured |\n|---|---|---|", flush=True)
    pacs = Pacs()
    table = sys.stdout
    try:
        for name in rows or ROWS:
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):  # The nodes' logs.
                for cells in ROWS[name](Rig(Path(scratch), pacs, small)):
                    print(f"| {' | '.join(cells)} |", file=table, flush=True)
    finally:
        pacs.entity.shutdown()


if __name__ == "__main__":
    main()
