"""File systems of the soak's own, and what the faults do to the one that has the jobs."""

import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from soak.plan import ACCOUNTS
from support.site import directory, uid

_ROOMY = "size=4g,nr_inodes=2m"


def _mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


@contextlib.contextmanager
def _mounted(path, *arguments):
    _mount(*arguments, path)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def new(options):
    """In the mount namespace of `contained`, which `directory` insists on."""
    return _mounted(directory(), "-t", "tmpfs", "-o", options, "soak")


def take_blocks(filler):
    with contextlib.suppress(OSError), filler.open("ab") as file:
        os.posix_fallocate(file.fileno(), filler.stat().st_size, shutil.disk_usage(filler).free)


def take_inodes(filler):
    with contextlib.suppress(OSError):
        for number in itertools.count():
            filler.with_name(str(number)).touch()


class JobsDisk:
    def __init__(self, stack):
        self.path = stack.enter_context(new(f"{_ROOMY},mode=755"))
        for account in ACCOUNTS:
            (self.path / account).mkdir(0o700)
            os.chown(self.path / account, uid(account), -1)

    @contextlib.contextmanager
    def nearly_full(self):
        """Yields the name for a filler. The disk shrinks, so that filling it is quick."""
        (folder := self.path / "filler").mkdir()
        now = os.statvfs(self.path)
        size = (now.f_blocks - now.f_bfree + 4000) * now.f_frsize
        _mount("-o", f"remount,size={size},nr_inodes={now.f_files - now.f_ffree + 4000}", self.path)
        try:
            yield folder / "filler"
        finally:
            _mount("-o", f"remount,{_ROOMY}", self.path)
            shutil.rmtree(folder)

    @contextlib.contextmanager
    def read_only(self, host):
        """Linux remounts nothing that has a file open for writing, so a read-only mount covers it.
        Running jobs are already beneath that, so their directories are made immutable."""
        cover = ("--bind", "-o", "ro", self.path)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, beneath := os.open(self.path, os.O_DIRECTORY))
            host.mount(*cover, self.path)
            stack.callback(host.unmount, self.path)
            stack.enter_context(_mounted(self.path, *cover))
            root = Path(f"/proc/{os.getpid()}/fd/{beneath}")
            folders = [root / folder for folder in self._in_use()]
            entries = [each for folder in folders for each in (folder, *folder.iterdir())]
            if entries := [entry for entry in entries if not entry.is_symlink()]:
                # It fails for a file that has just been renamed, and goes on with the others.
                stack.callback(subprocess.run, ["chattr", "-f", "-R", "-i", *folders])
                subprocess.run(["chattr", "-f", "+i", *entries])
            yield

    def _in_use(self):
        places = {Path(each.info["cwd"] or "/") for each in psutil.process_iter(["cwd"])}
        return [place.relative_to(self.path) for place in places if self.path in place.parents]

    @contextlib.contextmanager
    def away(self, host, mode):
        """For the service's host alone, which sees an empty mount point of root's."""
        host.mount("-t", "tmpfs", "-o", f"mode={mode}", "soak", self.path)
        try:
            yield
        finally:
            host.unmount(self.path)
