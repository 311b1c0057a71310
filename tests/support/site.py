"""A service in site mode, among the accounts of tests/clusters/accounts."""

import contextlib
import os
import pwd
import subprocess
import tempfile
from pathlib import Path

import besgate.admin.serve

# Only root can write the bytecode of these, and without it every start would compile them.
import besgate.engine.__main__
import besgate.worker.__main__  # noqa: F401
from support import Gate, missing
from support.service import BESGATE, Service, run_cli

SERVICE, ANN, BEN = "bg-service", "bg-ann", "bg-ben"
# Root then has no more right to a user's files than it has on a file system with root_squash.
SQUASHED = ("setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner")


def directory(owner="root", mode=0o755):
    if not (accounts := os.environ.get("BESGATE_ACCOUNTS")):
        missing("root, to make accounts under tests/clusters/contained tests/clusters/accounts")
    path = Path(tempfile.mkdtemp(dir=accounts if owner == "root" else home(owner)))
    path.chmod(mode)
    os.chown(path, uid(owner), -1)
    return path


def uid(account):
    return pwd.getpwnam(account).pw_uid


def home(account):
    return Path(pwd.getpwnam(account).pw_dir)


def gate_of(account):
    return Gate(directory(account))


def run_as(account, *command, environment=None):
    entry = pwd.getpwnam(account)
    return subprocess.run(
        list(map(str, command)),
        user=entry.pw_uid,
        group=entry.pw_gid,
        extra_groups=os.getgrouplist(account, entry.pw_gid),
        cwd=entry.pw_dir,
        env={"HOME": entry.pw_dir, "PATH": os.environ["PATH"], **(environment or {})},
        capture_output=True,
        text=True,
        timeout=120,
    )


class Site(Service):
    _besgate = (*SQUASHED, *BESGATE)

    def __init__(self, tables, environment=None):
        root = directory()
        self.socket = root / "run/besgate.sock"
        defaults = {"server.socket": self.socket, "site.group": "bg-users"}
        super().__init__(root, defaults | tables, {"SITE_SECRET": "hush", **(environment or {})})
        self._clients = {}

    @property
    def serve_arguments(self):
        return *super().serve_arguments, "--service-user", SERVICE

    def of(self, account):
        """The client of a user who has the account's name."""
        if account not in self._clients:
            self._clients[account] = self.client_for(self.add_user(account, account=account))
        return self._clients[account]

    def add_user(self, *arguments, **options):
        token = super().add_user(*arguments, **options)
        for log in self.state.glob("audit*.log"):
            os.chown(log, uid(SERVICE), -1)
        return token

    def workers(self, account):
        return self.descendants(f"worker for {account}")  # a zombie has no command line

    def doctor(self, account):
        return self.cli_without_service("doctor", *self.serve_arguments[1:], "--account", account)

    def cli_without_service(self, *arguments):
        return run_cli(*arguments, environment=self.environment)


@contextlib.contextmanager
def running(tables, environment=None):
    with contextlib.closing(Site(tables, environment)) as site:
        try:
            yield site.start()
        finally:
            print(site.log)
        assert "Traceback" not in site.log


def finish(client, job):
    """The ended job, and its output."""
    ended = client.wait(client.submit(job).id, 120)
    return ended, client.output(ended.id).decode()
