"""The words of an `sbatch` command line, as options with their long names."""

import re
from collections.abc import Iterator, Sequence

# Options since 22.05. They need their whole names, so that an abbreviation keeps its meaning.
_NEWER_FLAGS = {
    *("consolidate-segments", "external", "oom-kill-step", "resv-ports", "spread-segments"),
    "stepmgr",
}
_NEWER = {
    *_NEWER_FLAGS,
    *("container-id", "extra", "mem-update", "resources", "runtime", "segment", "tres-bind"),
    "tres-per-task",
}
FLAGS = frozenset(
    {
        *("contiguous", "help", "hold", "ignore-pbs", "no-requeue", "overcommit", "oversubscribe"),
        *("parsable", "quiet", "reboot", "spread-job", "test-only", "usage"),
        *("use-min-nodes", "verbose", "version", "wait", *_NEWER_FLAGS),
        # These can have a value, but only after "=".
        *("exclusive", "get-user-env", "nice", "no-kill", "propagate", "requeue"),
    }
)
"""Slurm's other options take the next word as their value, if they are given none."""

# Templates leave these empty, which sbatch takes for not given.
_MAY_BE_EMPTY = {
    *("account", "comment", "constraint", "dependency", "exclude", "mail-user", "nodelist"),
    *("qos", "reservation"),
}
_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile",
    "G": "gpus", "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill",
    "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose",
    "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip
_LONG = {
    *(FLAGS - _NEWER),
    *_SHORT.values(),
    *("acctg-freq", "batch", "bb", "bbf", "cluster-constraint", "comment", "container"),
    *("cores-per-socket", "cpu-freq", "cpus-per-gpu", "deadline", "delay-boot", "export"),
    *("export-file", "gid", "gpu-bind", "gpu-freq", "gpus-per-node", "gpus-per-socket"),
    *("gpus-per-task", "gres", "gres-flags", "hint", "kill-on-invalid-dep", "mail-type"),
    *("mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus"),
    *("network", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket"),
    *("open-mode", "power", "prefer", "priority", "profile", "reservation", "signal"),
    *("sockets-per-node", "switches", "tasks-per-node", "thread-spec", "threads-per-core"),
    *("time-min", "tmp", "uid", "wait-all-nodes", "wckey", "wrap"),
}
KNOWN = frozenset({*_LONG, *_NEWER})
"""Any other is a newer Slurm's or a SPANK plugin's, and may be a flag or not."""
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_SHORTEST_SLIP = 4


def split(text: str) -> list[str]:
    """As sbatch does a directive: unlike a shell's, its backslash also escapes within quotes."""
    words, word, quote = list[str](), None, ""
    for found in re.finditer(r"\\?.", text):
        piece = found[0]
        if piece == "#" and not quote:
            break
        if piece.isspace() and not quote:
            words += [] if word is None else [word]
            word = None
        elif piece == quote or (piece in "'\"" and not quote):
            word, quote = word or "", "" if quote else piece
        else:
            word = (word or "") + piece[-1]
    if quote:
        raise ValueError("a quotation is not closed")
    return words if word is None else [*words, word]


def options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A flag's value is empty. Raises `ValueError`."""
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        if word.startswith("--") and word != "--":
            written, equals, value = word[2:].partition("=")
            name = _unabbreviated(written)
            if name not in KNOWN and not equals and (not rest or rest[-1].startswith("-")):
                yield name, ""
                continue
            takes_next = not equals and name not in FLAGS
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:]
            if name in FLAGS and value:
                rest.append(f"-{value}")
                value = ""
            takes_next = not value and name not in FLAGS
        elif word.lower() in ("hetjob", "packjob"):
            raise ValueError(f"{word} makes several jobs of one, and besgate can follow only one")
        else:
            raise ValueError(f"{word!r:.80} is not an option of sbatch")
        is_missing = takes_next and not rest
        if takes_next and rest:
            value = rest.pop()
        if is_missing or not (value or name in FLAGS or name in _MAY_BE_EMPTY):
            raise ValueError(f"--{name} needs a value")
        yield name, value


def _unabbreviated(written: str) -> str:
    is_whole = written in KNOWN or written in _ALIASES
    meant = [written] if is_whole else sorted(n for n in _LONG if n.startswith(written))
    if len(meant) > 1:
        raise ValueError(f"--{written} could be --{' or --'.join(meant[:5])}")
    if not meant and (near := sorted(n for n in _LONG if _is_slip(written.replace("_", "-"), n))):
        raise ValueError(f"sbatch has no --{written}; did you mean --{near[0]}?")
    name = meant[0] if meant else written
    return _ALIASES.get(name, name)


def _is_slip(written: str, name: str) -> bool:
    """One letter off, or two swapped. A name that is further off, or short, may be a plugin's."""
    if len(written) < _SHORTEST_SLIP:
        return False
    same = max(n for n in range(len(name) + 1) if written.startswith(name[:n]))
    ours, theirs = written[same:], name[same:]
    swapped = ours[1:2] + ours[:1] + ours[2:]
    return theirs in (ours[1:], swapped) or theirs[1:] in (ours, ours[1:])
