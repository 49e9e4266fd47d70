import pytest

from tests.support.runs import run, write_spec


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path)


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """The test spec's run, unbroken."""
    return run(write_spec(tmp_path_factory.mktemp("straight")), "run")
