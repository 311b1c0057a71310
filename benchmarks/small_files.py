"""Many small files up and down, beside rsync with a daemon on loopback."""

import contextlib
import itertools
import os
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from rig import COMPARISON, besgate, compared, medians, output, scaled, seconds, table, wait_until

from besgate import Job
from besgate.testing.service import free_port

FILES = scaled(3000)


def make_tree(top, files):
    """Files of 1 KiB, 100 to a directory."""
    for number in range(files):
        (path := top / f"{number // 100}/{number}.dat").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(1024))
    return top


def count(top):
    return len(list(top.rglob("*.dat")))


@contextlib.contextmanager
def rsync_daemon(root):
    (config := root / "rsyncd.conf").write_text(
        f"log file = /dev/null\nreverse lookup = no\n[m]\npath = {root}\nread only = no\n"
        f"use chroot = no\nuid = {os.getuid()}\ngid = {os.getgid()}\n"
    )
    address = "127.0.0.1", free_port()
    options = f"--config={config}", f"--address={address[0]}", f"--port={address[1]}"

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    command = "rsync", "--daemon", "--no-detach", *options
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as daemon:
        try:
            wait_until(is_listening)
            yield f"rsync://{address[0]}:{address[1]}/m"
        finally:
            daemon.terminate()


@table(*COMPARISON)
def small_files():
    """Each copy goes to a new directory."""

    def timed(copy, *arguments, into=None):
        os.sync()
        took = seconds(partial(copy, *arguments))
        assert into is None or count(into) == FILES
        return took

    def new_directory():
        (path := root / str(next(numbers))).mkdir()
        return path

    def ours(put, fetch):
        job, back = service.client.submit(Job("true", await_uploads=True)), new_directory()
        return timed(put, job.id, tree), timed(fetch, job.id, "tree", back, into=back)

    def theirs():
        there, back, unflushed = new_directory(), new_directory(), new_directory()
        rsync, remote = partial(output, "rsync", "--archive"), f"{url}/{there.name}/"
        return (
            timed(rsync, "--fsync", tree, remote),
            timed(rsync, "--fsync", remote, back, into=back),
            timed(rsync, remote, unflushed, into=unflushed),
        )

    def fetch_by_cli(job, path, local):
        service.command("fetch", job, path, "--to", local)

    with (
        tempfile.TemporaryDirectory() as directory,
        rsync_daemon(root := Path(directory)) as url,
        besgate("local") as service,
    ):
        tree, numbers = make_tree(root / "tree", FILES), itertools.count()
        (up, down, unflushed), *own = medians(
            theirs,
            partial(ours, service.client.put, service.client.fetch),
            partial(ours, partial(service.command, "put"), fetch_by_cli),
        )
    for way, (sent, fetched) in zip(("`Client`", "the CLI"), own, strict=True):
        work = f"{FILES:,} small files {{}}, by {way}".format
        yield compared(work("up"), sent, "`rsync --fsync`", up)
        yield compared(work("down"), fetched, "`rsync --fsync`", down)
        yield compared(work("down"), fetched, "`rsync`", unflushed)
