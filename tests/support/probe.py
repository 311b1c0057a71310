"""probe.py LABEL PID [NAME=COMMAND]...: note all that a process can observe, in facts/LABEL.json.

It runs inside jobs, so it needs only Python's own library. Each COMMAND is one of the scheduler's.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def observed(pid):
    process = Path("/proc", pid)
    for entry in os.fsdecode((process / "environ").read_bytes()).split("\0")[:-1]:
        name, _, value = entry.partition("=")
        yield f"${name}", value
    for line in (process / "limits").read_text().splitlines()[1:]:
        yield f"limit {line[:25].strip()}", line[25:].split()[:2]
    status = dict(re.findall(r"(\w+):\t(.*)", (process / "status").read_text()))
    for name in ("Umask", "Uid", "Gid", "Groups", "SigIgn", "NoNewPrivs", "Cpus_allowed_list"):
        yield name, status[name]
    yield "nice", os.getpriority(os.PRIO_PROCESS, int(pid))
    yield "directory", str((process / "cwd").readlink())
    yield (
        "descriptors",
        {d.name: str(d.readlink()) for d in (process / "fd").iterdir() if len(d.name) < 2},
    )


label, pid, *commands = sys.argv[1:]
facts = dict(observed(pid))
for name, _, command in (each.partition("=") for each in commands):
    done = subprocess.run(["/bin/sh", "-c", command], stdout=subprocess.PIPE, check=False)
    facts[name] = os.fsdecode(done.stdout).strip()
draft = Path(__file__).parent / f"facts/.{label}"
draft.write_text(json.dumps(facts))
draft.rename(draft.with_name(f"{label}.json"))
