"""The service's host: it has mounts and a clock of its own, and an init system."""

import contextlib
import subprocess
import threading

import psutil

from support import eventually
from support.jumping import preload
from support.site import Site


class Host(Site):
    """It sees what was mounted before it was made. Users' workers keep the machine's clock, as the
    launcher gives them none of its environment."""

    def __init__(self, stack, tables, environment):
        super().__init__(tables, environment)
        self._is_down = threading.Lock()
        # cat holds the namespace until its input is closed.
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(command, **pipes))
        assert holder.stdout.readline(), "cannot make a mount namespace"
        self._enter = ("nsenter", f"--target={holder.pid}", "--mount")
        self._besgate = (*self._enter, "env", *self._fake_clock(), *Site._besgate)

    def _fake_clock(self):
        # Or libfaketime would share a semaphore between processes, which a killed one may hold.
        self.mount("-t", "tmpfs", "-o", "ro", "soak", "/dev/shm")
        self.set_clock(0)
        return (
            f"LD_PRELOAD={preload(self.root, 'libfaketimeMT.so.1')}",
            f"FAKETIME_TIMESTAMP_FILE={self.root / 'clock'}",
            *("FAKETIME_CACHE_DURATION=1", "FAKETIME_DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1"),
        )

    def set_clock(self, seconds_ahead):
        """Each process follows within two seconds."""
        (draft := self.root / "clock.new").write_text(f"+{seconds_ahead}\n")
        draft.replace(self.root / "clock")

    def mount(self, *arguments):
        subprocess.run([*self._enter, "mount", *arguments], check=True)

    def unmount(self, path):
        subprocess.run([*self._enter, "umount", "--lazy", path], check=True)

    def restart_if_ended(self):
        if self._is_down.acquire(blocking=False):
            try:
                if not self.running:
                    self.launch()
            finally:
                self._is_down.release()

    @contextlib.contextmanager
    def down(self, crash):
        with self._is_down:
            processes = []
            with contextlib.suppress(psutil.Error):
                processes = self.descendants("")
            self.process.kill() if crash else self.process.terminate()
            self.process.wait(60)
            eventually(lambda: not any(map(psutil.Process.is_running, processes)))
            yield
