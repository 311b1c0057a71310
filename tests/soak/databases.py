"""Each kind of database on a small disk of its own, and what the faults do to it."""

import contextlib
import importlib
import shutil
import sqlite3
import subprocess

from soak import disks
from support import eventually, postgresql
from support.site import SERVICE, directory


class Sqlite:
    """Its disk is the whole state directory."""

    def __init__(self, stack):
        self.disk = self.state = stack.enter_context(disks.new("size=192m,mode=700"))
        self.tables = {}

    def _connect(self):
        path = self.state / "besgate.db"
        return contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None))

    @contextlib.contextmanager
    def away(self, _):
        """It has no server to restart, so another program keeps it locked."""
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def short_of_room(self):
        with self._connect() as connection:  # or commits would go on fitting into the old log
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        yield

    def back_up(self, host):
        file = directory(SERVICE) / "backup"
        made = host.cli_without_service("backup", file, "--state", self.state)
        assert made.returncode == 0, made.stderr
        return file

    def restore(self, host, file, *options):
        done = host.cli_without_service("restore", file, *options, *host.serve_arguments[1:5])
        for litter in (file.parent, *self.state.glob("replaced-*")):
            shutil.rmtree(litter)
        return done


class Postgresql:
    def __init__(self, stack):
        self.disk, self.state = stack.enter_context(disks.new("size=768m,mode=700")), directory()
        self._server = postgresql.Server(self.disk)
        self._failure = importlib.import_module("psycopg").Error
        self._server.create()
        stack.callback(self._server.stop, crash=True)
        self._url = self._server.new_database()
        self.tables = {"postgresql.url": self._url}

    @contextlib.contextmanager
    def away(self, dice):
        self._server.stop(crash=dice.random() < 0.5)
        try:
            yield
        finally:
            self._server.start()

    @contextlib.contextmanager
    def short_of_room(self):
        """It gives up if it cannot write its log."""
        yield
        try:
            self._server.sql("CHECKPOINT")
        except self._failure:
            self._server.restart(crash=True)

    def back_up(self, _):
        return subprocess.check_output([self._server._bin / "pg_dump", "-Fc", self._url])

    def restore(self, host, dump, *options):
        server, name = self._server, self._url.rpartition("/")[2]
        server.sql(f"DROP DATABASE {name} WITH (FORCE)")
        server.sql(f"CREATE DATABASE {name} OWNER besgate")
        subprocess.run([server._bin / "pg_restore", "-d", self._url], input=dump, check=True)
        held = "SELECT 1 FROM lease WHERE expires_at > extract(epoch FROM now())"
        eventually(lambda: not server.sql(held, self._url))
        return host.cli_without_service("restore", *options, *host.serve_arguments[1:5])


KINDS = {"sqlite": Sqlite, "postgresql": Postgresql}
