"""A short run of the fault campaign on each set-up."""

import os
import sys

import pytest

from tests.support.programs import ROOT, program, run


@pytest.mark.slow
@pytest.mark.parametrize(("set_up", "kills"), [("embedded", 2), ("shared", 4)])
def test_no_promise_is_broken(set_up, kills):
    for needed in "storescp", "redis-server", "postgres":
        program(needed)
    options = ["--set-up", set_up, "--studies", 20, "--kills", kills]
    campaign = run(sys.executable, "-m", "benchmarks.faults", *options, cwd=ROOT)
    assert campaign.returncode == 0, campaign.stdout + campaign.stderr
    assert "0 acknowledged images lost" in campaign.stdout
    assert "disk filled" in campaign.stdout or os.geteuid() != 0
