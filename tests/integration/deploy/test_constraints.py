"""constraints.txt pins the tested version of everything that pyproject.toml requires."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.programs import ROOT

PINS = {
    canonicalize_name(name): Version(version)
    for line in (ROOT / "constraints.txt").read_text().splitlines()
    if not line.startswith("#")
    for name, version in [line.split("==")]
}


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert PINS[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_pins_fit_every_build_of_torch():
    assert not any(version.local for version in PINS.values())
    assert not any(name.startswith(("cuda-", "nvidia-", "triton")) for name in PINS)
