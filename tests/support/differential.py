"""One script through a scheduler's own command and through besgate, from the same shell.

Whatever differs must be on that scheduler's list in docs/differences.md.
"""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, eventually, lines
from support.site import ANN, directory, home, uid

MAX_DIFFERENCES = 12
PLAIN = ""
UNUSUAL = r"""
umask 027
ulimit -S -s unlimited -n 333 -c 8 -t 4000 -f 900000 -u 2000 -l 32 -v 9000000
export GENOME=hg38 EMPTY= LINES_OF=$'one\ntwo\n' QUOTES="'\" \$HOME \`id\` \\" IFS=$' \t\n'
export COLOUR=$'\e[1m' LATIN=$'caf\xe9' LC_ALL=C.UTF-8 TZ=Asia/Tokyo PS1='[\u] ' CDPATH=/nowhere
export CUDA_VISIBLE_DEVICES=7 TMPDIR=$HOME PYTHONPATH=/nowhere LD_LIBRARY_PATH=/nowhere
export besgate_claim=1:0 besgate_status=7 SHELL=/bin/dash HOSTNAME=elsewhere TERM=vt52 status=x
unset LOGNAME
module() { echo "loading $*"; }; export -f module
# None of the job script's own commands may come from here.
mkdir ../bin
for name in ln readlink mv rm mkdir chmod tail uname; do ln -s /bin/false ../bin/$name; done
export PATH=$PWD/../bin:$PATH
ODD=(a.b=dot 'with space=x')
"""
"""Far from any default. It is also in another group, and in a directory by way of a link."""


def allowed(scheduler):
    """For each entry of the list: the names of its facts."""
    section = (ROOT / "docs/differences.md").read_text().split(f"\n## {scheduler}\n")[1]
    rows = re.findall(r"(?m)^\| (.*?) \| (.+) \|$", section.partition("\n## ")[0])[2:]
    assert 0 < len(rows) <= MAX_DIFFERENCES
    return [re.findall(r"`([^`]+)`", facts) for facts, _ in rows]


def unlisted(ours, theirs, scheduler):
    """A line for each fact that differs. Its name is `WHO: WHAT`, and an entry may omit the WHO."""
    listed = {name for entry in allowed(scheduler) for name in entry}
    return [
        f"{name}: {ours.get(name)!r} by besgate, but {theirs.get(name)!r}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
        if not listed & {name, name.partition(": ")[2]}
    ]


class Comparison:
    """A subclass says how to ask its scheduler, and which of its values are each job's own."""

    command: str
    """The scheduler's submit command."""
    scheduler: str
    """The heading of its list."""

    def __init__(self, cluster, site):
        self.cluster, self.site = cluster, site
        self.root = directory(ANN)
        self.work = self.root / "work"

    def native_id(self, printed):
        """From the output of the submit command."""
        raise NotImplementedError

    def is_over(self, native_id):
        raise NotImplementedError

    def afterwards(self, native_id):
        """What the scheduler says of the ended job, by name."""
        raise NotImplementedError

    def general(self, facts, native_id):
        """The facts, with a word in place of each value that no two jobs share."""
        raise NotImplementedError

    def within_a_job(self, shell):
        """The command that has a job run this file, and waits for it."""
        raise NotImplementedError

    def assert_alike(self, script, *arguments, **options):
        """Returns besgate's facts."""
        ours, theirs = self.run(script, *arguments, **options)
        if found := unlisted(ours, theirs, self.scheduler):
            pytest.fail("\n".join(found), pytrace=False)
        probes = set(re.findall(r"\bprobe (\w+)", script))
        assert probes <= {name.partition(":")[0] for name in ours}, ours
        return ours

    def run(self, script, shell=PLAIN, *, in_a_job=False, arguments=(), files=None, meanwhile=None):
        """The facts of the job by besgate, and by the scheduler's own command.

        In the script, `probe LABEL` notes its surroundings. `meanwhile` is called with the
        scheduler's id.
        """
        shutil.copy(ROOT / "tests/support/probe.py", self.root)
        probe = f'probe() {{ {sys.executable} -I {self.root}/probe.py "$1" $$ "${{@:2}}"; }}'
        (self.root / "probe.sh").write_text(probe)
        self._reset(script := script.replace("PROBE", f". {self.root}/probe.sh"), files)
        process = self._start(shell, shlex.join(arguments), in_a_job)
        try:
            theirs = self._facts("native", process, meanwhile)
            self._reset(script, files)
            (self.root / "next").touch()
            ours = self._facts("besgate", process, meanwhile)
        finally:
            (self.root / "next").touch()
            process.wait(60)
        return ours, theirs

    def _start(self, prelude, arguments, in_a_job):
        is_unusual = prelude is UNUSUAL
        (self.root / "link").symlink_to("work")
        besgate = f"{sys.executable} -m besgate submit job.sh {'--' * bool(arguments)} {arguments}"
        (file := self.root / "shell.sh").write_text(
            f"#!/bin/bash\ncd {self.root}/{'link' if is_unusual else 'work'}\n{prelude}\n"
            f'submit() {{ env "${{ODD[@]}}" "${{@:2}}" >../$1.out 2>&1; echo $? >../$1.status; }}\n'
            f"submit native {self.command} job.sh {arguments}\n"
            "until [ -e ../next ]; do sleep 0.1; done\n"
            f"submit besgate {besgate}\n"
        )
        command = self.within_a_job(file) if in_a_job else ["bash", str(file)]
        command = ["sg", "bg-lab", "-c", shlex.join(command)] if is_unusual else command
        environment = {"PATH": "/usr/bin:/bin", "SHELL": "/bin/bash", "LANG": "C.UTF-8"}
        environment["BESGATE_URL"] = f"unix:{self.site.socket}"
        enter = [self.cluster.directory / "enter", "-u", ANN]
        return subprocess.Popen([*enter, *command], env=environment, cwd=home(ANN))

    def _reset(self, script, files):
        """The working directory itself stays, as the shell is in it."""
        for folder in (self.work, self.root / "facts"):
            folder.mkdir(exist_ok=True)
            os.chown(folder, uid(ANN), -1)
            for entry in folder.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for name, text in {"job.sh": script, **(files or {})}.items():
            (self.work / name).write_text(text)
            os.chown(self.work / name, uid(ANN), -1)

    def _facts(self, way, process, meanwhile):
        status = self.root / f"{way}.status"
        eventually(lambda: process.poll() is not None or lines(status))
        printed = (self.root / f"{way}.out").read_text()
        assert lines(status) == ["0"], printed
        if way == "native":
            native_id = self.native_id(printed)
        else:
            client = self.site.client
            self.job = client.get(int(printed.split()[-1]))
            first = (self.job.member_ids or [self.job.id])[0]
            native_id = re.match(r"\d+", eventually(lambda: client.get(first).native_id))[0]
        if meanwhile:
            meanwhile(native_id)
        eventually(lambda: self.is_over(native_id), 120)
        if way == "besgate":
            self.job = self.site.client.wait(self.job.id, 60)
        facts = {f"afterwards: {name}": said for name, said in self.afterwards(native_id).items()}
        for file in (self.root / "facts").glob("*.json"):
            facts |= {f"{file.stem}: {n}": v for n, v in json.loads(file.read_text()).items()}
        for file in filter(Path.is_file, self.work.rglob("*")):
            about, name = file.stat(), file.relative_to(self.work)
            facts[f"files: {name}"] = file.read_text(errors="replace")
            facts[f"files: mode of {name}"] = f"{stat.filemode(about.st_mode)} {about.st_gid}"
        return self.general(facts, native_id)


def replaced(facts, patterns):
    """With each regular expression replaced by its word, in the names and in the values."""

    def general(text):
        for pattern, word in patterns.items():
            text = re.sub(pattern, word, text)
        return text

    return {
        general(name): general(
            value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        )
        for name, value in facts.items()
    }
