"""Fixtures and settings for every test directory."""

import importlib.util
import os
import sys

# Torch reads this as it is imported. Its idle threads would spin on the cores of other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from hypothesis import HealthCheck, settings

import shardstate as ss
from tests.ranks import Pools, freeze_heap, take_turns

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # Or importing bitsandbytes would ask the hub for a kernel.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# The tests start hundreds of processes, each of which would otherwise compile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
take_turns()

# torchtitan's pins clash with the `dev` extra's, so .ci/run gives its tests a run of their own.
if not importlib.util.find_spec("torchtitan"):
    collect_ignore = ["shardstate/integrations/torchtitan", "tests/titan"]

settings.register_profile(
    "shardstate",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("shardstate")


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not os.environ.get("SHARDSTATE_TEST_ALL"):
        pytest.skip("It takes long. Set SHARDSTATE_TEST_ALL=1 to run it.")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    freeze_heap()


@pytest.fixture(scope="session")
def pools():
    with Pools() as pools:
        yield pools


@pytest.fixture(scope="module")
def ranks(pools):
    """``ranks(n, fn, *args, timeout=120, **kwargs)`` runs ``fn`` on ``n`` gloo ranks."""
    yield pools.run
    pools.renew()


@pytest.fixture
def again(tmp_path):
    """``again(tree, **options)`` saves the tree, and loads it with the options."""

    def save_and_load(tree, **options):
        ss.save(tmp_path, tree)
        return ss.load(tmp_path, **options)

    return save_and_load
