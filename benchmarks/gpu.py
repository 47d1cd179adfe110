"""This module times backlogs on a GPU. Each row yields its work, its target and what it measured."""

import torch

from benchmarks import inputs
from benchmarks.rig import CORES
from benchmarks.serving import ROUNDS, TITLES, compared

STUDIES = {"uc": 48, "colposcopy": 96, "paper": 48}
SENDERS = 4
"""One sender waits for each image's answer, and so could not keep a GPU busy."""
BASELINE_WORKERS = sorted({max(CORES // share, 1) for share in (1, 2, 4)})


def backlogs(rig):
    if not torch.cuda.is_available():
        yield "The backlogs on a GPU", "5x", "Not run: no GPU"
        return
    for kind in TITLES:
        yield backlog(rig, kind)


def backlog(rig, kind):
    """Compare ScopeNode with the plain node, at the number of workers with which that does best."""
    plain = {}
    for workers in [1] if rig.small else BASELINE_WORKERS:
        with rig.baseline(kind, workers, gpu=True) as port:
            plain[workers] = studies_per_hour(rig, port, kind)
    best = max(plain, key=plain.get)
    with rig.scopenode(kind, gpu=True) as node:
        rates = [studies_per_hour(rig, node.port, kind) for _ in range(1 if rig.small else ROUNDS)]
    measured = compared([(rate, plain[best]) for rate in rates], "studies an hour")
    return f"Backlog of {TITLES[kind]}, on a GPU", "5x", f"{measured} with {best} workers"


def studies_per_hour(rig, port, kind):
    count = SENDERS if rig.small else STUDIES[kind]
    studies = [inputs.study(kind, 2 if rig.small else None) for _ in range(count)]
    return 3600 * count / rig.backlog(port, studies, SENDERS)
