"""Keeping another Python's packages, which a user's PYTHONPATH may have, out of our programs.

Only `sys.path` changes. The variable stays as it is, for the jobs that inherit it.
"""

import os
import re
import sys
from pathlib import Path

_VERSION = re.compile(r"[\\/]python(\d+\.\d+)")


def prefer_own_packages() -> None:
    """In `besgate` and `python -m besgate.MODULE`. A program that imports us keeps its order."""
    entries = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    program = sys.orig_argv[-len(sys.argv) :][:1]  # a script's path, or a module's name
    if not (entries and program and Path(program[0]).name.partition(".")[0] == "besgate"):
        return
    given = {Path(entry).resolve() for entry in entries.split(os.pathsep)}
    ours = Path(__file__).parents[1].resolve()

    def rank(entry: str) -> int:
        if (path := Path(entry).resolve()) not in given:
            return 2
        if ours not in given:
            return 3
        # We are installed by PYTHONPATH, as `module load` does it, and so may be what we need.
        is_foreign = set(_VERSION.findall(entry)) - {"{}.{}".format(*sys.version_info)}
        return 0 if path == ours else 3 if is_foreign else 1

    sys.path.sort(key=rank)
