"""What every staging protocol must do, through a real service, against a real server."""

import contextlib
import random
import re
import secrets
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs
import pytest

from besgate.model import Creation, JobInfo, Staging, StagingCredential, codec
from besgate.testing import report
from besgate.testing.aids import sh
from besgate.testing.relay import Relay
from besgate.testing.service import ServiceProcess

_ODD_NAME = "-a b'\"$(x)*%41#?;é.txt"


@attrs.define(slots=False)
class FileServer:
    """A running server, and a way to its files that does not go through the protocol under test.

    If its files are not in a directory of this machine, override `write` and `read`.
    """

    url: str
    """The URL of a directory that can be written, with no slash at its end."""
    directory: Path
    """That directory's path on this machine."""
    credential: StagingCredential | None = None
    """One that the server accepts, if it needs any."""
    wrong_credential: StagingCredential | None = None
    """One that it refuses."""
    settings: Mapping[str, Any] = attrs.Factory(dict)
    """The service's `[staging]` table, such as the `ca` or `known_hosts` that vouch for it."""
    stranger: str | None = None
    """Like `url`, but of a working server whose certificate or host key is not trusted."""
    query: str = ""
    """What to end every URI with, from its question mark on."""

    def write(self, name: str, content: bytes) -> None:
        """Put a file under `url`, making its directories."""
        (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        for each in (path, *path.parents[: len(Path(name).parts) - 1]):
            each.chmod(0o777)  # the server may run as another account

    def read(self, prefix: str) -> dict[str, bytes]:
        """Every file under a directory, by its name there."""
        files = (path for path in (self.directory / prefix).rglob("*") if path.is_file())
        return {str(path.relative_to(self.directory / prefix)): path.read_bytes() for path in files}


@attrs.frozen
class _Rig:
    server: FileServer
    service: ServiceProcess
    folder: str
    """The case's own, on the server."""

    def write(self, name: str, content: bytes) -> None:
        self.server.write(f"{self.folder}/{name}", content)

    def entry(self, file: str, end: str, name: str, url: str = "", **fields: Any) -> Staging:
        uri = f"{url or self.server.url}/{self.folder}/{quote(name)}{self.server.query}"
        fields = {"credential": self.server.credential, end: uri, **fields}
        return Staging(file, **fields)

    def run(self, script: str, *entries: Staging) -> JobInfo:
        return self.service.run(sh(script, staging=entries))

    def fails_before_it_runs(self, entry: Staging) -> str:
        job = self.run("true", entry)
        assert (job.state, job.outcome, job.native_id) == ("Failed", "staging", None)
        reason = job.reason or ""
        assert f"stage in {entry.file} " in reason
        assert "plugin failed" not in reason
        assert list(Path(job.directory).iterdir()) == []
        return reason


class StagingSuite:
    """Subclass this under a name that begins with `Test`, and give it a class fixture `server`."""

    has_permissions = False
    """Set it if the protocol carries files' permissions."""

    @pytest.fixture(scope="class")
    @classmethod
    def besgate_service(
        cls, server: FileServer, tmp_path_factory: pytest.TempPathFactory
    ) -> Iterator[ServiceProcess]:
        staging = {"attempts": 3, "first_pause": 0.1, "timeout": 12, **server.settings}
        tables: dict[str, Any] = {"backends.local": {}, "staging": staging}
        with contextlib.closing(ServiceProcess(tmp_path_factory.mktemp("kit"), tables)) as service:
            yield service.start()

    @pytest.fixture
    def rig(
        self, request: pytest.FixtureRequest, server: FileServer, besgate_service: ServiceProcess
    ) -> _Rig:
        suite = f"{type(self).__name__} ({server.url.partition(':')[0]})"
        request.node.user_properties.append((report.PROPERTY, suite))
        return _Rig(server, besgate_service, secrets.token_hex(4))

    def test_files_and_directories_in_and_out(self, rig: _Rig) -> None:
        large = random.Random(1).randbytes(9_000_000) + b"\r\n\x1a"
        tree = {"empty": b"", _ODD_NAME: b"odd", "a=b, c+d/deep/file": b"deep"}
        for name, content in {"large": large, **{f"tree/{n}": c for n, c in tree.items()}}.items():
            rig.write(f"in/{name}", content)
        rig.write("out/large", b"to be replaced")
        job = rig.run(
            "mv got/large sent; mv tree folder",
            rig.entry("got/large", "source", "in/large"),
            rig.entry("tree", "source", "in/tree"),
            rig.entry("sent", "target", "out/large"),
            rig.entry("folder", "target", "out/new/tree"),
            rig.entry(f"folder/{_ODD_NAME}", "target", "out/into/"),
        )
        assert job.outcome == "succeeded", job.reason
        expected = {"large": large, f"into/{_ODD_NAME}": b"odd"}
        expected |= {f"new/tree/{name}": content for name, content in tree.items()}
        delivered = rig.server.read(f"{rig.folder}/out")
        assert {name: delivered[name] == expected.get(name) for name in delivered} == dict.fromkeys(
            expected, True
        )

    def test_a_directory_that_may_overwrite_nothing(self, rig: _Rig) -> None:
        """It comes file by file, even where the protocol can synchronise a whole tree."""
        for name in ("a", "deep/b"):
            rig.write(f"tree/{name}", name.encode())
        entry = rig.entry("tree", "source", "tree", creation=Creation.DONT_OVERWRITE)
        job = rig.run('test "$(cat tree/a tree/deep/b)" = adeep/b', entry)
        assert job.outcome == "succeeded", job.reason

    def test_no_copy_is_more_open_than_its_original(self, rig: _Rig) -> None:
        if not self.has_permissions:
            pytest.skip("the protocol has no permissions")
        rig.run("mkdir -m 700 d; : >d/f; chmod 400 d/f", rig.entry("d", "target", "d"))
        job = rig.run("true", rig.entry("d", "source", "d"))
        for folder in (rig.server.directory / rig.folder, Path(job.directory)):
            found = [(folder / name).stat().st_mode & 0o777 for name in ("d", "d/f")]
            assert found == [0o700, 0o400], job.reason

    def test_creation_flags(self, rig: _Rig) -> None:
        for name in ("log", "kept"):
            rig.write(name, b"old ")
        job = rig.run(
            "printf new >>log",
            rig.entry("log", "source", "log", creation=Creation.DONT_OVERWRITE),
            rig.entry("log", "source", "log", creation=Creation.APPEND),
            rig.entry("log", "target", "kept", creation=Creation.DONT_OVERWRITE),
            *(rig.entry("log", "target", n, creation=Creation.APPEND) for n in ("log", "fresh")),
            rig.entry("log", "target", "free", creation=Creation.DONT_OVERWRITE),
        )
        assert (job.outcome, job.exit_code) == ("staging", 0)
        assert re.fullmatch(
            r"cannot stage out log to [^;]*/kept: [^;]*exists already[^;]*", job.reason or ""
        )
        assert rig.server.read(rig.folder) == {
            "kept": b"old ",
            "log": b"old old old new",
            **dict.fromkeys(("fresh", "free"), b"old old new"),
        }

    def test_a_missing_source(self, rig: _Rig) -> None:
        rig.write("other", b"")
        reason = rig.fails_before_it_runs(rig.entry("data", "source", "missing"))
        assert "there is no such file" in reason

    def test_a_wrong_credential_is_told_and_no_credential_is_shown(self, rig: _Rig) -> None:
        if not (wrong := rig.server.wrong_credential):
            pytest.skip("the server takes no credential")
        rig.write("file", b"")
        reason = rig.fails_before_it_runs(rig.entry("data", "source", "file", credential=wrong))
        assert "tried" not in reason  # which could lock the account
        assert re.search("(?i)login|auth|signature", reason.partition(": ")[2]), reason
        client, state = rig.service.client, rig.service.state
        answers = [codec.dump((job, client.description(job.id))) for job in client.jobs()]
        kept = [path.read_text("latin-1") for path in state.rglob("*") if path.is_file()]
        everything = "".join([str(answers), rig.service.log, *kept])
        for credential in filter(None, (wrong, rig.server.credential)):
            for kind in set(credential.kinds) - {"host_key"}:
                assert max(getattr(credential, kind).splitlines(), key=len) not in everything

    def test_a_server_that_nobody_vouches_for(self, rig: _Rig) -> None:
        if not rig.server.stranger:
            pytest.skip("there is no untrusted server to try")
        rig.write("file", b"")
        reason = rig.fails_before_it_runs(rig.entry("data", "source", "file", rig.server.stranger))
        assert re.search("certificate|host key", reason.partition(": ")[2])

    def test_a_server_that_stalls(self, rig: _Rig) -> None:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            entry, _ = _diverted(rig.entry("data", "source", "file"), silent)
            job = rig.service.client.submit(sh("true", staging=[entry]))
            silent.settimeout(60)
            held, _ = silent.accept()
        with held:  # the later tries are refused, which is quicker
            reason = rig.service.client.wait(job.id, 120).reason or ""
        assert re.fullmatch(r"cannot stage in data .* \(tried 3 times\)", reason), reason

    def test_a_connection_that_is_cut_is_tried_again(self, rig: _Rig) -> None:
        rig.write("file", content := random.Random(2).randbytes(3_000_000))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            entry, port = _diverted(rig.entry("data", "source", "file"), listener)
            relay = Relay(listener, port, cut_after=len(content) // 2)
            job = rig.run("true", entry)
        assert job.outcome == "succeeded", job.reason
        assert {path.read_bytes() == content for path in Path(job.directory).iterdir()} == {True}
        if not relay.has_cut:
            pytest.skip("the protocol's data has a connection of its own")


def _diverted(entry: Staging, listener: socket.socket) -> tuple[Staging, int]:
    """With the listener's port in its source, and the port that it had."""
    source = entry.source or ""
    if not (port := re.search(r"(?<=127\.0\.0\.1:)\d+|(?<=localhost:)\d+", source)):
        pytest.skip("the URI has no port on this machine")
    source = f"{source[: port.start()]}{listener.getsockname()[1]}{source[port.end() :]}"
    return attrs.evolve(entry, source=source), int(port[0])
