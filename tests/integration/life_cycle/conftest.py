import pytest

from tests.support.stepped import Pacs, SteppedNode


@pytest.fixture
def pacs():
    return Pacs("PACS")


@pytest.fixture
def node(tmp_path, pacs):
    return SteppedNode(tmp_path / "node", pacs)


@pytest.fixture
def command(node, scopenode):
    """Runs `scopenode` on the node's folder, and returns all that it printed."""

    def run(*arguments, fails=False):
        outcome = scopenode(*arguments, "--data-dir", node.data_dir)
        assert bool(outcome.exit_code) == fails, outcome.output
        return outcome.output

    return run
