"""Staging and direct transfer beside curl, against nginx on loopback.

The service flushes each file to disk, so curl is shown both with and without `sync`.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
from rig import MIB, ROUNDS, duration, sampling, scaled, seconds, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from besgate import Job, Staging
from besgate.testing.service import ServiceProcess
from support import servers, sh

SIZE, SMALL_FILES = scaled(1024) * MIB, scaled(1000)


def memory(service):
    front, total = psutil.Process(service.process.pid), 0
    for process in (front, *front.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total + psutil.Process().memory_info().rss


def measure(service, work):
    """The seconds that it took, and the most memory that the service and client added."""
    os.sync()
    before = memory(service)
    with sampling(partial(memory, service), 0.1) as samples:
        took = seconds(work)
    return took, max(max(samples) - before, 0)


def compare(service, title, ours, curl, written):
    """`written` gives the file that a round leaves."""

    def flushed():
        curl()
        subprocess.run(["sync", *written()], check=True)

    results = {work: [] for work in (ours, curl, flushed)}
    for _ in range(ROUNDS):
        for work, rounds in results.items():
            rounds.append(measure(service, work))
            assert [path.stat().st_size for path in written()] == [SIZE]
            written()[0].unlink()
    own, *peers = (statistics.median(took for took, _ in each) for each in results.values())
    extra = max(size for _, size in results[ours]) / MIB
    return f"{SIZE // MIB:,} MiB {title}", *map(duration, (own, *peers)), f"{extra:.0f} MiB"


def succeed(service, job):
    ended = service.run(job)
    assert ended.outcome == "succeeded", ended.reason


def transfers(root, server, service):
    big, work, client = server.directory / "big", root / "work", service.client
    work.mkdir()
    with big.open("wb") as file:
        file.writelines([os.urandom(MIB)] * (SIZE // MIB))
    login = f"{server.credential.user}:{server.credential.password}"

    def curl(*arguments):
        command = ["curl", "-sSf", "--noproxy", "*", "-u", login, *arguments]
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def written():
        return [*work.iterdir(), *server.directory.glob("copy")]

    entry = Staging("big", source=f"{server.url}/big", credential=server.credential)
    staged = Job(staging=[entry], working_directory=str(work))
    holder, download = (
        service.run(sh("true", working_directory=str(work))),
        curl("-o", work / "big", entry.source),
    )
    source = service.run(sh("true", working_directory=str(server.directory)))
    for title, ours, theirs in (
        ("staged in", lambda: succeed(service, staged), download),
        ("uploaded", lambda: client.put(holder.id, big), curl("-T", big, f"{server.url}/copy")),
        ("downloaded", lambda: client.fetch(source.id, "big", work / "big"), download),
    ):
        yield compare(service, title, ours, theirs, written)

    with servers.scripted() as web:
        web.answers = {f"/{number}": bytes(1024) for number in range(SMALL_FILES)}
        entries = [Staging(path[1:], source=web.url + path) for path in web.answers]
        many = Job(staging=entries, working_directory=str(work))
        own, extra = measure(service, lambda: succeed(service, many))
        fetch = curl("-o", f"{root}/small-#1", f"{web.url}/[0-{SMALL_FILES - 1}]")
        peer, _ = measure(service, fetch)
        flush = seconds(lambda: subprocess.run(["sync", *root.glob("small-*")], check=True))
    figures = *map(duration, (own, peer, peer + flush)), f"{extra / MIB:.0f} MiB"
    yield f"{SMALL_FILES:,} files of 1 KiB staged in", *figures


@table("Work", "besgate", "curl", "curl, then `sync`", "Extra memory")
def large_files():
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.nginx(root := Path(folder), "http") as nginx,
        contextlib.closing(ServiceProcess(root, {"backends.local": {}})) as own,
    ):
        yield from transfers(root, nginx, own.start())
