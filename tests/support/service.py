"""The kit's service process, with the CLI and plain HTTP beside the Python client."""

import contextlib
import json
import subprocess
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import requests

from besgate.admin.users import UserRegistry
from besgate.model import Role
from besgate.model.access import TokenRequest
from besgate.process.login import Login
from besgate.service.access.callers import Audit
from besgate.store import migrate
from besgate.testing.service import BESGATE, ServiceProcess, free_port, isolated_environment

__all__ = ["BESGATE", "Service", "free_port", "http", "isolated_environment", "run_cli"]


def run_cli(*arguments, environment, **options):
    command = [*BESGATE, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run(command, env=environment, **options)


def install_plugin(root, source, name="site"):
    """Returns the environment in which it is installed."""
    folder = root / "site-packages"
    (metadata := folder / f"{name}_plugin-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[besgate.plugins]\n{name} = {name}_plugin\n")
    imports = "from besgate.hookspecs import *\nfrom besgate.model import *\n"
    (folder / f"{name}_plugin.py").write_text(imports + textwrap.dedent(source))
    return {"PYTHONPATH": str(folder)}


def foreign_packages(folder):
    """Returns the environment with what besgate needs, but built for another Python."""
    for name in ("attrs", "click", "lxml", "psutil", "uvloop"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise ImportError('for another Python')")
    return {"PYTHONPATH": str(folder)}


@cache
def empty_database():
    with tempfile.TemporaryDirectory() as directory:
        migrate(path := Path(directory, "besgate.db"))
        return path.read_bytes()


class Service(ServiceProcess):
    """With `postgresql.url` among its tables, it runs on that database."""

    new_database = None
    """Set by `--postgresql`, to give every service one."""

    def __init__(self, root, tables, environment=None):
        if Service.new_database and not any(name.startswith("postgresql") for name in tables):
            tables = {"postgresql.url": Service.new_database(), **tables}
        super().__init__(root, tables, environment)
        self._tables = tables

    def replica(self):
        """Another on the same state, with a port and a log of its own. It is not started."""
        other = type(self)(Path(tempfile.mkdtemp(dir=self.root)), self._tables)
        other.state, other.config, other.environment = self.state, self.config, self.environment
        return other

    def start(self):
        """Migrating is a slow part of each start. The kit's and the CLI's services do it."""
        if not (self.state.exists() or self.postgresql):
            self.state.mkdir(0o700)
            (self.state / "besgate.db").touch(0o600)
            (self.state / "besgate.db").write_bytes(empty_database())
        return super().start()

    def add_user(self, name, role=Role.USER, account=None, **token):
        """As `besgate user add` does, without the second that its start takes."""
        with self.store() as store:
            users = UserRegistry(store, Audit(self.state, by_host=bool(self.postgresql)))
            return users.add(name, account or Login.current().user, role, TokenRequest(**token))

    def audit(self, action, **facts):
        (log,) = self.state.glob("audit*.log")
        entries = map(json.loads, log.read_text().splitlines())
        return [entry for entry in entries if entry.items() >= {"action": action, **facts}.items()]

    @property
    def client_environment(self):
        return self.environment | {"BESGATE_URL": self.url, "BESGATE_TOKEN": self.token}

    def cli(self, *arguments, **options):
        """By default outside the repository, as a job may run where it is submitted."""
        (directory := self.root / "shell").mkdir(exist_ok=True)
        options = {"environment": self.client_environment, "cwd": directory} | options
        return run_cli(*arguments, **options)

    def cli_on(self, host, *arguments, **options):
        """As `cli`, on what seems another machine, with a port forwarded to this one."""
        (folder := self.root / f"host-{host}").mkdir(exist_ok=True)
        renaming = f"import socket\nsocket.gethostname = lambda: {host!r}\n"
        (folder / "sitecustomize.py").write_text(renaming)
        environment = options.pop("environment", self.client_environment)
        return self.cli(*arguments, environment=environment | {"PYTHONPATH": folder}, **options)

    def http(self, method, path, token=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {token or self.token}"} | (headers or {})
        return http(method, self.url + path, headers=headers, **options)


@contextlib.contextmanager
def serving(root, tables, environment=None, kind=Service):
    """On the local backend, for a module's tests."""
    tables = {"backends.local": {"slots": 8, "kill_wait": 1}} | tables
    with contextlib.closing(kind(root, tables, environment)) as service:
        yield service.start()
        assert "Traceback" not in service.log, service.log


def http(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False  # no proxy stands between a test and its own service
        return session.request(method, url, timeout=60, **options)
