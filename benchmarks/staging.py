"""Staging and direct transfer beside curl, against nginx on loopback. Prints Markdown.

python benchmarks/staging.py      (`make bench-staging` does this)

The service flushes each file to disk, so curl is shown both with and without `sync`.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from besgate import Job, Staging
from besgate.testing.service import ServiceProcess
from support import servers, sh

MIB, SIZE, SMALL_FILES, ROUNDS = 2**20, 2**31, 1000, 3


def memory(service):
    front, total = psutil.Process(service.process.pid), 0
    for process in (front, *front.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total + psutil.Process().memory_info().rss


def measure(service, work):
    """The seconds that it took, and the most memory that the service and client added."""
    os.sync()
    before, peak, done = memory(service), [0], threading.Event()

    def watch():
        while not done.wait(0.1):
            peak.append(memory(service))

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    return seconds, max(max(peak) - before, 0)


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
    own, *peers = (SIZE / MIB / statistics.median(s for s, _ in r) for r in results.values())
    beside = " | ".join(f"{rate:,.0f} MiB/s ({own / rate:.2f}x)" for rate in peers)
    extra = max(size for _, size in results[ours]) / MIB
    print(f"| {title} | {own:,.0f} MiB/s | {beside} | {extra:.0f} MiB |", flush=True)


def succeed(service, job):
    ended = service.run(job)
    assert ended.outcome == "succeeded", ended.reason


def main(root, server, service):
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
    print("| 2 GiB | besgate | curl | curl, then sync | Extra memory |\n|" + " --- |" * 5)
    for title, ours, theirs in (
        ("Staged in", lambda: succeed(service, staged), download),
        ("Uploaded", lambda: client.put(holder.id, big), curl("-T", big, f"{server.url}/copy")),
        ("Downloaded", lambda: client.fetch(source.id, "big", work / "big"), download),
    ):
        compare(service, title, ours, theirs, written)

    with servers.scripted() as web:
        web.answers = {f"/{number}": bytes(1024) for number in range(SMALL_FILES)}
        entries = [Staging(path[1:], source=web.url + path) for path in web.answers]
        many = Job(staging=entries, working_directory=str(work))
        seconds, _ = measure(service, lambda: succeed(service, many))
        connections = web.connections
        peer, _ = measure(service, curl("-o", f"{root}/#1", f"{web.url}/[0-{SMALL_FILES - 1}]"))
    print(f"\n{SMALL_FILES:,} files of 1 KiB over {connections} connection(s):", end=" ")
    print(f"{seconds:.1f} s; curl {peer:.1f} s")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.nginx(root := Path(folder), "http") as nginx,
        contextlib.closing(ServiceProcess(root, {"backends.local": {}})) as own,
    ):
        main(root, nginx, own.start())
