"""The faults."""

import contextlib
import random
import re
import shutil
import signal
import subprocess
import time

import psutil

from besgate.testing.service import send_signal
from soak import disks

GRACE = 5
"""The backend's setting. The jobs' disk is in trouble for longer."""
_JUMP = 91 * 86400
"""Past both `keep_for` and `give_up_after`."""


class Faults:
    """Each takes how long it lasts and its own dice, and returns whether it hit anything.

    A hit may be a dict of what else the checker must know.
    """

    def __init__(self, site, cluster, receiver, database, jobs_disk, evidence, runs):
        self._site, self._cluster, self._receiver = site, cluster, receiver
        self._database, self._evidence, self._runs = database, evidence, runs
        self._jobs_disk, self._backup = jobs_disk, None

    def prepare(self, round_):
        """Before it, so that its jobs are accepted after the backup."""
        if any(fault.name == "restore" for fault in round_.faults):
            marks = "|".join(task.mark for each in round_.requests for task in each.tasks)
            self._backup = time.time(), marks, self._database.back_up(self._site)

    def inflict(self, fault):
        """Once another job has started, so that it falls on some that are under way."""
        size = self._runs.stat().st_size
        _within(5, lambda: b"start" in self._runs.read_bytes()[size:])
        time.sleep(fault.delay)
        began = time.time()
        if hit := getattr(self, fault.name)(fault.seconds, random.Random(fault.seed)):
            entry = {"name": fault.name, "from": began, "to": time.time()}
            self._evidence.note("faults", entry | (hit if isinstance(hit, dict) else {}))

    def _find(self, *roles):
        """Among the service's own descendants, once there are any."""
        deadline = time.monotonic() + 40
        while time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                if found := [each for role in roles for each in self._site.descendants(role)]:
                    return found
            time.sleep(0.1)
        return []

    def nothing(self, *_):
        return False

    def kill_front(self, *_):
        return send_signal(self._find("serve"))

    def kill_engine(self, *_):
        return send_signal(self._find("besgate.engine"))

    def kill_launcher(self, *_):
        self._find("besgate.engine")
        self._site.process.kill()
        return True

    def kill_everything(self, *_):
        self._find("besgate.engine")
        every = self._find("")
        self._site.process.kill()
        return send_signal(every)

    def stop_service(self, *_):
        self._find("besgate.engine")
        self._site.process.terminate()
        return True

    def kill_workers(self, seconds, dice):
        hit = False
        for _ in range(3):
            workers = self._find("worker for", "service worker")
            hit |= send_signal(dice.sample(workers, (len(workers) + 1) // 2))
            time.sleep(seconds / 6)
        return hit

    def freeze_engine(self, seconds, _):
        hit = send_signal(engines := self._find("besgate.engine"), signal.SIGSTOP)
        time.sleep(seconds)
        send_signal(engines, signal.SIGCONT)
        return hit

    def stop_scheduler(self, seconds, _):
        with self._cluster.stopped():
            time.sleep(seconds)
        return True

    def freeze_scheduler(self, seconds, _):
        """Calls time out, and are carried out all the same once it wakes."""
        with self._cluster.frozen():
            time.sleep(3 + seconds)
        return True

    def crash_scheduler(self, seconds, _):
        """It comes back from an older state: it forgets jobs, reruns others, and reuses ids."""
        state, older = (self._cluster.directory / name for name in ("state", "state.older"))
        with self._cluster.stopped():
            subprocess.run(["cp", "-a", state, older], check=True)
        time.sleep(seconds)
        self._cluster.signal_controller(signal.SIGKILL)
        with self._cluster.stopped():
            shutil.rmtree(state)
            older.rename(state)
        return True

    def fail_receiver(self, seconds, _):
        self._receiver.failing = True
        time.sleep(seconds)
        self._receiver.failing = False
        return True

    def restart_database(self, seconds, dice):
        with self._database.away(dice):
            time.sleep(seconds)
        return True

    def fill_disk(self, seconds, _):
        """From when the service first runs into it."""
        filler, known = self._database.disk / "filler", len(self._site.log)
        deadline, hit = time.monotonic() + 10, False
        with self._database.short_of_room():
            while time.monotonic() < deadline:
                disks.take_blocks(filler)  # also whatever becomes free
                if not hit and re.search("disk is full|No space left", self._site.log[known:]):
                    deadline, hit = time.monotonic() + seconds, True
                time.sleep(0.1)
            filler.unlink()
        return hit

    def fill_jobs_disk(self, seconds, dice):
        take = dice.choice([disks.take_blocks, disks.take_blocks, disks.take_inodes])
        deadline = time.monotonic() + GRACE + seconds
        with self._jobs_disk.nearly_full() as filler:
            while time.monotonic() < deadline:
                take(filler)
                time.sleep(0.1)
        return {"how": take.__name__}

    def make_jobs_disk_read_only(self, seconds, _):
        with self._jobs_disk.read_only(self._site):
            time.sleep(GRACE + seconds)
        return True

    def take_jobs_disk_away(self, seconds, dice):
        how, mode = dice.choice([("unmounted", "755"), ("unreadable", "000")])
        with self._jobs_disk.away(self._site, mode):
            time.sleep(2 * GRACE + seconds)
        return {"how": how}

    def restore(self, seconds, dice):
        """Once a job that the backup lacks has started, so that there is one to adopt."""
        backed_up_at, marks, backup = self._backup
        options = dice.choice([(), ("--no-hold",)])
        _within(20, lambda: re.search(f"start ({marks}) ", self._runs.read_text()))
        time.sleep(seconds / 2)
        with self._site.down(crash=dice.random() < 0.5):
            done = self._database.restore(self._site, backup, *options)
        refusal = done.stderr if done.returncode else None
        return {"from": backed_up_at, "options": options, "refusal": refusal}

    def jump_clock(self, seconds, dice):
        """An engine looks for overdue jobs once a minute and as it starts, so one may be killed."""
        known, ahead = len(self._site.log), time.gmtime(time.time() + _JUMP)
        stamp = time.strftime('"time": "%Y-%m-%d', ahead)
        self._site.set_clock(_JUMP)
        time.sleep(2 + seconds)
        if dice.random() < 0.5:
            self.kill_engine()
        time.sleep(4 + seconds)
        _within(20, lambda: stamp in self._site.log[known:])
        self._site.set_clock(0)
        time.sleep(2)
        return stamp in self._site.log[known:] and {"by": _JUMP}


def _within(seconds, condition):
    """Wait for it, but go on without it."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
