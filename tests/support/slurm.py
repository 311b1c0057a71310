"""A real, throw-away Slurm, whose commands a test can wrap in order to stage a fault."""

import contextlib
import os
import re
import shutil
import signal

from support import clusters, eventually

COMMANDS = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sacctmgr")

# The default of 10 s would make every outage in the tests that much longer.
_QUICK = "MessageTimeout=3"


class Cluster(clusters.Cluster):
    def show(self, native_id):
        words = self.run("scontrol", "--oneliner", "show", "job", native_id).split()
        # A later one is part of free text, such as the SubmitLine.
        return dict(word.split("=", 1) for word in words[::-1] if re.match(r"[A-Z]\S*=", word))

    def live(self, name):
        """The ids of the jobs that have this name, and that Slurm has not ended."""
        rows = map(str.split, self.run("squeue", "--noheader", "--format=%i %j").splitlines())
        return [row[0] for row in rows if row[1] == name]

    def signal_controller(self, number):
        rows = map(str.split, (self.directory / "pids").read_text().splitlines())
        os.kill([int(row[1]) for row in rows if row[0] == "slurmctld"][-1], number)

    @contextlib.contextmanager
    def frozen(self):
        self.signal_controller(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_controller(signal.SIGCONT)

    def forget_jobs(self, cold=False):
        """The controller crashes, and comes back with none. A `cold` start tells the accounts."""
        self.signal_controller(signal.SIGKILL)
        self.stop()
        for saved in (self.directory / "state").glob("job_state*"):
            saved.unlink()
        self.run("env", f"CLUSTER_COLD={'1' * cold}", self._script, "start", self.directory)

    def requeue(self, native_id):
        """Returns a function that cuts Slurm's wait of two minutes short, though not to nothing:
        a restart within the same second can fail to launch."""
        self.run("scontrol", "requeue", native_id)
        eventually(lambda: self.show(native_id)["JobState"] == "PENDING")
        return lambda: self.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+3")


def cluster(*settings, accounting=False, slots=16, spank="", job_submit="", cli_filter=""):
    """`spank` is the path of a SPANK plugin's C source. The filters are Lua scripts, as text."""
    needed = ["slurmctld", "slurmd", "munged", *(["slurmdbd", "mariadbd"] if accounting else [])]
    options = {"CLUSTER_CONF": "\n".join([_QUICK, *settings]), "CLUSTER_ACCT": "1" * accounting}
    options |= {"CLUSTER_SLOTS": str(slots), "CLUSTER_SPANK": str(spank)}
    options |= {"CLUSTER_JOB_SUBMIT": job_submit, "CLUSTER_CLI_FILTER": cli_filter}
    return Cluster.up("slurm", needed, options)


class Wrappers:
    """Slurm's commands, each behind a script that notes the call in `calls`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        for name in COMMANDS:
            self.restore(name)

    def wrap(self, name, script):
        """In the script, `real` is the real command with the call's arguments, and `once`
        succeeds only the first time."""
        draft = self.directory / f".{name}"
        draft.write_text(
            f"#!/bin/bash\ncd {self.directory}\necho {name} >>calls\n"
            f'arguments=("$@")\nreal() {{ {shutil.which(name)} "${{arguments[@]}}"; }}\n'
            f"once() {{ mkdir {name}.once 2>/dev/null; }}\n{script}\n"
        )
        draft.chmod(0o755)
        draft.replace(self.directory / name)

    def restore(self, name):
        self.wrap(name, "real")

    def calls(self, name):
        log = self.directory / "calls"
        return log.read_text().split().count(name) if log.exists() else 0
