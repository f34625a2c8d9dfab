import os
import sys
from unittest.mock import patch

import pytest

from tests.support import forking, services
from tests.support.commands import CORE_LIMIT_VARIABLE, Sentmill
from tests.support.models import TinyModels

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Tiny models gain nothing from more threads, which would spin on the other test processes' cores.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# Without cached bytecode, every process would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# No test may read a real account's credentials or query a cloud metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}


def pytest_addoption(parser):
    parser.addoption("--fresh-interpreters", action="store_true", help="start every process without the fork servers")


def pytest_collection_modifyitems(items):
    """Start the slowest directories first, so that parallel workers finish together."""
    order = ["faults", "stored", "acceptance", "integration", "unit"]
    items.sort(key=lambda item: order.index(item.path.parent.name))


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must collect the same ids, and the bytes of a gzip or zip file contain a timestamp."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Each model is compared with transformers and calibrated once, not once for each test."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def fork_servers(pytestconfig):
    if pytestconfig.getoption("fresh_interpreters") or sys.platform != "linux":
        yield
        return
    with (
        forking.run_fork_servers() as environment,
        patch.dict(os.environ, environment),
        patch("subprocess.Popen", forking.ForkingPopen),
    ):
        yield


@pytest.fixture
def sentmill(tmp_path, shared_cache, fork_servers):
    command = Sentmill(tmp_path, shared_cache)
    command.environment[CORE_LIMIT_VARIABLE] = "1"
    yield command
    command.stop_all()


@pytest.fixture(scope="session")
def new_postgres_database():
    with services.Postgres() as server:
        yield server.create_database


@pytest.fixture
def redis(sentmill):
    """A password-protected broker, configured as SENTMILL_BROKER_URL of `sentmill`."""
    server = services.Redis(password="hunter2")
    sentmill.environment["SENTMILL_BROKER_URL"] = server.url
    yield server
    server.stop()


@pytest.fixture
def long_job(sentmill, tiny_models):
    from tests.support.long_job import LongJob

    return LongJob(sentmill, tiny_models.encoder())
