"""The fixtures, as a pytest plugin, so that the plugins' tests have them too."""

import contextlib
import signal
from importlib.metadata import distributions

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    *(f"support.{name}" for name in ("members", "service", "site", "slurm", "soap", "ssh"))
)

from besgate.config import PostgresqlConfig  # noqa: E402
from besgate.store import migrate  # noqa: E402
from support import ROOT, Gate, missing, postgresql, slurm  # noqa: E402
from support.in_process import InProcess  # noqa: E402
from support.service import Service  # noqa: E402
from support.soap import Soap  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A run in the background ignores Ctrl-C, and so would every command that a test sends it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

LOCAL = {"slots": 8, "kill_wait": 1}
SLURM = {"min_poll_interval": 0.1, "max_poll_interval": 0.5, "grace": 5, "timeout": 20}
DATABASES = ["sqlite", pytest.param("postgresql", marks=pytest.mark.postgresql)]
BACKENDS = ["local", pytest.param("slurm", marks=pytest.mark.slurm)]


def pytest_addoption(parser):
    parser.addoption("--postgresql", action="store_true", help="run each Service on PostgreSQL")


@pytest.fixture(scope="session")
def database_server():
    """A PostgreSQL. A test that stops it starts it again."""
    with postgresql.server() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _on_postgresql_if_asked(request):
    if request.config.getoption("postgresql"):
        Service.new_database = request.getfixturevalue("database_server").new_database


@pytest.fixture(scope="module", params=DATABASES)
def new_place(request, tmp_path_factory):
    """For each kind of database: makes one with today's tables, for a `Store`."""
    if request.param == "postgresql":
        server = request.getfixturevalue("database_server")
        return lambda: PostgresqlConfig(url=server.new_database())

    def new():
        migrate(path := tmp_path_factory.mktemp("store") / "100% odd?.db")
        return path

    return new


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"start_service", "own_service", "doctor", "alone"} & set(item.fixturenames):
            item.add_marker("own_service")


@pytest.fixture
def start_service(tmp_path):
    """Starts a service of the test's own, from the tables of its configuration."""
    with contextlib.ExitStack() as stack:

        def start(tables=None, environment=None):
            service = Service(tmp_path, tables or {"backends.local": LOCAL}, environment)
            stack.callback(lambda: (service.close(), print(service.log)))
            return service.start()

        yield start


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A service on the local backend, for all the tests that do it no harm."""
    root = tmp_path_factory.mktemp("local")
    tables = {"backends.local": LOCAL, "limits.failed_logins_per_minute": 1000}
    tables["files.roots"] = [root]  # so that no test reaches the developer's home
    with contextlib.closing(Service(root, tables)) as service:
        yield service.start()
        assert "Traceback" not in service.log


@pytest.fixture
def front(tmp_path):
    """A front in the test's own process, where a debugger can follow it. It has no engine."""
    with InProcess(tmp_path / "state") as front:
        yield front


@pytest.fixture
def soap(service):
    return Soap(service)


@pytest.fixture(scope="session")
def cluster():
    """A Slurm with no accounting, for all the tests that do it no harm."""
    with slurm.cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm_service(tmp_path_factory, cluster):
    tables = {"backends.slurm": SLURM | {"allow_native": ["hold", "comment", "n*"]}}
    root = tmp_path_factory.mktemp("slurm 100% (it's %j)")
    with contextlib.closing(Service(root, tables, cluster.environment)) as service:
        yield service.start()
        assert "Traceback" not in service.log


@pytest.fixture(params=BACKENDS)
def any_service(request):
    return request.getfixturevalue("service" if request.param == "local" else "slurm_service")


@pytest.fixture(params=BACKENDS)
def own_service(request):
    """On each backend, a service that the test may kill."""
    environment = request.getfixturevalue("cluster").environment if request.param == "slurm" else {}
    table = LOCAL if request.param == "local" else SLURM
    return request.getfixturevalue("start_service")(
        {f"backends.{request.param}": table}, environment
    )


@pytest.fixture
def every_plugin():
    installed = {distribution.name for distribution in distributions()}
    for page in ROOT.glob("plugins/*/README.md"):
        if (name := f"besgate-{page.parent.name}") not in installed:
            missing(name)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
