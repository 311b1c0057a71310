"""PBS's `select` statement, and the older requests that it turns into one."""

import re
from collections.abc import Mapping

from besgate.hookspecs import PosixBatchDialect, parse_integer


class Unlike(ValueError):
    """PBS takes the request, but the fields of a job cannot hold it."""


def of_select(select: str) -> tuple[int, dict[str, str]]:
    """The number of chunks, and the resources of each."""
    total, kinds = 0, []
    for group in select.split("+"):
        words = group.split(":")
        total += 1 if "=" in words[0] else parse_integer(words.pop(0))
        if odd := [word for word in words if not re.fullmatch(r"\w+=.+", word)]:
            raise ValueError(f"{odd[0]!r:.80} in -l select is not of the form NAME=VALUE")
        kinds.append({name: value for name, _, value in (word.partition("=") for word in words)})
    if any(kind != kinds[0] for kind in kinds):
        raise Unlike("-l select has chunks of several kinds, and a job's nodes are all alike")
    return total, kinds[0]


def of_old_style(requests: Mapping[str, str]) -> tuple[str, str]:
    """`select` and `place`, from such as `nodes=2:ppn=4` and the whole job's `mem`."""
    chunk = dict(requests)
    if "nodes" not in chunk:
        return _select(1, chunk), ""
    nodes, *shared = chunk.pop("nodes").split("#")
    if "+" in nodes:
        raise Unlike("-l nodes has several kinds of node, and a job's nodes are all alike")
    first, *words = nodes.split(":")
    count = parse_integer(first) if first.isdecimal() else 1
    if "=" in first:
        words.append(first)
    elif not first.isdecimal():
        chunk["host"] = first
    counts = {"ppn": 1, "cpp": 1}
    for word in (*words, *(word for word in shared if word not in ("excl", "shared"))):
        name, equals, value = word.partition("=")
        if not equals:
            chunk[name] = "True"
        elif name in counts:
            counts[name] = parse_integer(value)
        else:
            raise ValueError(f"PBS Pro does not take {name:.80}= in -l nodes; use -l select")
    cpus = count * counts["ppn"] * counts["cpp"]
    if (total := parse_integer(chunk.get("ncpus", str(cpus)))) % cpus:
        raise ValueError(f"-l ncpus is not a multiple of the {cpus} CPUs in -l nodes")
    chunk |= {"ncpus": str(total // count), "mpiprocs": str(counts["ppn"])}
    if "mem" in chunk:
        chunk["mem"] = str(PosixBatchDialect.parse_size(chunk["mem"]) // count)
    return _select(count, chunk), "scatter:excl" if "excl" in shared else "scatter"


def _select(count: int, chunk: Mapping[str, str]) -> str:
    return ":".join((str(count), *map("=".join, chunk.items())))
