import gc
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

_cache = tempfile.TemporaryDirectory()
os.environ.update(FTRAIN_CACHE=_cache.name, HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
# Two workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is imported.
if find_spec("triton") and not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"
# A full collection walks all of torch and transformers.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow tests, and run the property tests in full")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
