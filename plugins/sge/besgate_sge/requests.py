"""A script's `-pe` and `-l`, whose meaning each site defines, as a job's resources.

Every `-l` starts as a native option, and is taken from there if a field can say the same.
"""

import math
import re
from typing import NamedTuple

from besgate.hookspecs import ScriptDraft, parse_integer
from besgate_sge.settings import Complex, SgeSettings

# What sites commonly call these. Another scheduler has nothing else to go by.
_USUAL_MEMORY = ("h_vmem", "mem_free", "m_mem_free", "h_data", "h_rss", "virtual_free", "vf", "mem")
_USUAL_GPUS = ("gpu", "gpus", "ngpus")
_USUAL_MPI = re.compile("mpi|orte")


class Parallel(NamedTuple):
    environment: str
    fewest: int
    slots: int
    is_open: bool
    """Whether it takes as many more slots as there are."""


def parallel(text: str) -> Parallel:
    environment, _, slots = text.partition(" ")
    fewest, dash, most = slots.partition("-")
    least, is_open = parse_integer(fewest or "1"), bool(dash and not most)
    return Parallel(environment, least, parse_integer(most or fewest), is_open)


def is_project(option: str, draft: ScriptDraft) -> bool:
    """Another scheduler has one account, which either -A or -P can name."""
    if draft.settings is None:
        return bool(draft.notes.get("charged by", option) == option)
    return (option == "P") == _site(draft).projects


def take_plain(draft: ScriptDraft) -> None:
    """The requests whose meaning does not depend on the slots."""
    if draft.native.get("l.h_rt", "infinity").lower() != "infinity":
        draft.resources["wall_time"] = _seconds(draft.native.pop("l.h_rt"))
    elif draft.job.resources.wall_time:
        draft.native.pop("l.h_rt", None)
    name = _site(draft).exclusive
    for key in (f"l.{name}", *(["l.excl"] if name == "exclusive" else [])):
        if draft.native.get(key, "").lower() in ("true", "1"):
            del draft.native[key]
            draft.resources["exclusive"] = True


def set_resources(draft: ScriptDraft) -> None:
    slots, nodes = _set_slots(draft, draft.notes["pe"]) if "pe" in draft.notes else (1, 1)
    site, wanted = _site(draft), draft.resources
    memory, gpus = (site.memory, site.gpus) if draft.settings else _guesses(draft, slots)
    parts = {"slot": slots, "job": 1, "host": nodes}

    def take(resource: Complex | None) -> tuple[str, int] | None:
        """Its amount, and how many times the job gets that, if both are known."""
        if resource and (times := parts[resource.per]):
            amount = draft.native.get(f"l.{resource.name}", "0")
            if amount.lower() not in ("0", "infinity"):
                return draft.native.pop(f"l.{resource.name}"), times
        return None

    if memory and (asked := take(memory)):
        field = {"slot": "memory_per_cpu", "job": "memory", "host": "memory_per_node"}[memory.per]
        wanted[field] = _size(asked[0])
    if asked := take(site.disk):
        wanted["disk"] = _size(asked[0]) * asked[1]
    for name, resource in site.licences.items():
        if asked := take(resource):
            wanted.setdefault("licences", {})[name] = parse_integer(asked[0]) * asked[1]
    # A job's own GPUs may not divide between its nodes.
    if gpus and nodes and (nodes == 1 or gpus.per != "job") and (asked := take(gpus)):
        wanted["gpus_per_node"] = parse_integer(asked[0]) * asked[1] // nodes
        if site.gpu_type and f"l.{site.gpu_type}" in draft.native:
            wanted["gpu_type"] = draft.native.pop(f"l.{site.gpu_type}")


def _site(draft: ScriptDraft) -> SgeSettings:
    return draft.settings if isinstance(draft.settings, SgeSettings) else SgeSettings()


def _set_slots(draft: ScriptDraft, asked: Parallel) -> tuple[int, int | None]:
    """The number of slots, and of nodes if the environment fixes that."""
    name, fewest, slots, is_open = asked
    if fewest > slots:
        raise ValueError(f"the range of slots in -pe {name:.80} is empty")
    nodes = _nodes(draft, name, slots) if draft.settings else _guessed_nodes(draft, name, slots)
    counts = {"cpus_per_task": slots} if nodes == 1 else {"tasks": slots, "nodes": nodes}
    draft.resources |= counts
    if fewest < slots == draft.wanted.total_cpus:
        draft.native["pe.min"] = str(fewest)
    if is_open and slots == draft.wanted.total_cpus:
        draft.native |= {"pe": name, "pe.open": ""}
    return slots, nodes


def _nodes(draft: ScriptDraft, environment: str, slots: int) -> int | None:
    """An environment that the JSDL filter would not choose by itself becomes a native option."""
    site = _site(draft)
    each = (
        slots if environment == site.smp_environment else site.fixed_environments.get(environment)
    )
    nodes = slots // each if each and not slots % each else None
    if nodes == 1:
        chosen: str | None = site.smp_environment
    elif nodes:
        chosen = [name for name, size in site.fixed_environments.items() if size == each][-1]
    else:
        chosen = site.mpi_environment
    if slots == 1 and site.allows_native("pe"):
        chosen = None
    if environment != chosen and not draft.job.resources.nodes:
        draft.native["pe"] = environment
    return nodes


def _guessed_nodes(draft: ScriptDraft, environment: str, slots: int) -> int | None:
    nodes = None if _USUAL_MPI.search(environment) else 1
    if environment != "smp" and slots > 1:
        where = "one node" if nodes else "any nodes"
        draft.notices.append(f"-pe {environment:.80} was taken to mean {slots} CPUs on {where}")
    return nodes


def _guesses(draft: ScriptDraft, slots: int) -> tuple[Complex | None, Complex | None]:
    """The resources for memory and GPUs, on another scheduler."""
    sizes = {n: draft.native[f"l.{n}"] for n in _USUAL_MEMORY if f"l.{n}" in draft.native}
    memory = max(sizes, key=lambda name: _size(sizes[name]), default=None)
    for name in sizes.keys() - {memory}:
        del draft.native[f"l.{name}"]
        draft.notices.append(f"-l {name} is covered by -l {memory}, which is the job's memory")
    gpus = next((name for name in _USUAL_GPUS if f"l.{name}" in draft.native), None)
    for guessed, per in ((memory, "slot"), (gpus, "node")):
        if guessed and slots > 1:
            draft.notices.append(f"-l {guessed} was taken to count for each {per}")
    return (
        Complex(name=memory) if memory else None,
        Complex(name=gpus, per="host") if gpus else None,
    )


def _seconds(text: str) -> int:
    found = re.fullmatch(r"(?:([0-9]{0,9}):([0-9]{0,9}):)?([0-9]{0,9})", text)
    hours, minutes, seconds = (int(part or 0) for part in found.groups()) if found else (0, 0, 0)
    if not (total := (hours * 60 + minutes) * 60 + seconds):
        raise ValueError(f"{text!r:.80} is not a time such as 3600 or 1:30:00")
    return total


def _size(text: str) -> int:
    """A bare number is bytes, and a small letter is a power of 1000."""
    if not (found := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?)(?:([kmgtKMGT])[bB]?)?", text)):
        raise ValueError(f"{text!r:.80} in -l is not a size such as 500M or 4G")
    letter = found[2] or " "
    return math.ceil(
        float(found[1]) * (1000.0 if letter.islower() else 1024.0) ** " KMGT".index(letter.upper())
    )
