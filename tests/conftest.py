import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import pretend
from tests.support.pool import Pool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Where torch's kernels are about as fast as ours, two races could end differently.
os.environ["SHARDWRIGHT_DENSE_KERNELS"] = "avx512"

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def pool():
    workers = Pool()
    yield workers
    workers.close()


@pytest.fixture(scope="session")
def device_pool():
    """Workers that have the pretend accelerator."""
    workers = Pool(prepare=pretend.install)
    yield workers
    workers.close()


@pytest.fixture
def shared():
    """The folder of real data and workloads, which is no part of the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"needs the real data in {SHARED}")
    return SHARED
