import os

import pytest
from click.testing import CliRunner
from hypothesis import settings

from dicom_node.cli import main
from tests.support import servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("SCOPENODE_")]:
    del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch  # It takes seconds, which most tests can do without.

        if not torch.cuda.is_available():
            pytest.skip("It needs an NVIDIA GPU.")


@pytest.fixture(scope="session")
def scopenode():
    """Runs the command in this process, to import torch only once. A traceback fails the test."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def postgresql_url():
    with servers.postgresql() as url:
        yield url
