import itertools
import os
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.corpus import write_word_tokenizer
from tests.support.in_ranks import SharedRanks
from tests.support.shared import NO_DATA

# No test may reach the hosts that the shipped recipes name.
os.environ["MIDTRAIN_MIRRORS"] = (
    "https://olmo-checkpoints.org=file:///nonexistent https://olmo-data.org=file:///nonexistent"
)

# Nor may a developer's own downloads change what a test sees. The hub's models stay where they are cached.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
os.environ["MIDTRAIN_DOWNLOADS"] = str(Path(tempfile.gettempdir()) / f"midtrain-tests-{uuid.uuid4().hex}")
# A dead server or a full disk would otherwise be waited for.
os.environ["MIDTRAIN_RETRY_SECONDS"] = "0"
# No test cuts the power, and waiting for the disk would be most of the time of many.
os.fsync = lambda _descriptor: None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="Fail a test that skips, unless it lacks public data.")


def pytest_collection_modifyitems(items):
    # A file runs on one worker. If the longest began last, the other worker would sit idle.
    items.sort(key=lambda item: item.path.name not in ("test_olmo.py", "test_week.py"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--forbid-skips") and NO_DATA not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"Skipped under --forbid-skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def pools():
    """Ranks by their number. Each pool starts when first used, and serves the whole session."""
    from megatron_ext.launch.local import gpu_count

    class Pools(dict):
        def __missing__(self, count):
            if 0 < gpu_count() < count:
                pytest.skip(f"needs {count} GPUs, or none")
            return self.setdefault(count, SharedRanks(count))

    pools = Pools()
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_word_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    from tests.support.models import FAMILIES, save_awkward

    return {family: save_awkward(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def new_project(tmp_path, awkward, pools):
    from tests.support.project import Project

    numbers = itertools.count()
    return lambda family="olmo3": Project(tmp_path / f"project{next(numbers)}", awkward[family], pools)


@pytest.fixture
def project(new_project):
    return new_project()
