"""A script's `-n`, `-R`, `-M`, `-gpu` and `-sp`, whose meaning depends on the site."""

import re
from collections.abc import Mapping

from besgate.backend import read_size
from besgate.hookspecs import ScriptDraft, parse_integer
from besgate_lsf.settings import LsfSettings

_SECTION = re.compile(r"\b(\w+)\s*\[([^\[\]]*)\]")
_HIGHEST_PRIORITY = 1000
SIZE_OPTIONS = (("n", "R.span"), ("M", "R.rusage"), ("gpu",))
"""In groups that mean something only together."""


def read(name: str, value: str, draft: ScriptDraft) -> bool:
    """False for any other option, and for a value that no field can hold."""
    if name in ("n", "M", "gpu"):
        draft.notes[f"-{name}"] = value
    match name:
        case "n":
            draft.native.pop("n.min", None)
            fewest, _, most = value.partition(",")
            draft.resources["tasks"] = parse_integer(most or fewest, parse_integer(fewest))
            if int(fewest) < draft.resources["tasks"]:
                draft.native["n.min"] = str(int(fewest))
        case "R":
            _read_requirement(value, draft)
        case "M":
            draft.notes["memory limit"] = _size(value.removesuffix("!"), draft)
        case "gpu":
            return _read_gpus(value, draft)
        case "sp":
            return _read_priority(parse_integer(value), draft)
        case _:
            return False
    return True


def written(draft: ScriptDraft) -> dict[str, str]:
    names = (name for group in SIZE_OPTIONS for name in group)
    return {name: draft.notes[f"-{name}"] for name in names if f"-{name}" in draft.notes}


def read_sizes(options: Mapping[str, str], draft: ScriptDraft) -> None:
    for name, value in options.items():
        if name.startswith("R."):
            if set(value) & set("[]"):
                raise ValueError(f"{value!r:.80} is not one section of a requirement")
            _read_requirement(f"{name[2:]}[{value}]", draft)
        elif not read(name, value, draft):
            draft.native[name] = value
    set_resources(draft)


def set_resources(draft: ScriptDraft) -> None:
    wanted = draft.resources
    slots = wanted.get("tasks", 1)
    nodes = _set_span(draft, slots)
    if draft.wanted.total_cpus != slots:
        draft.native.pop("n.min", None)  # the job's own count has overridden the range
    if wanted.get("gpus_per_node") and not nodes:
        nodes = wanted["nodes"] = 1
        if draft.settings is None:
            draft.notices.append("with GPUs and no span[ptile=], all the slots are on one host")
    shares = {"task": slots, "host": nodes or 1, "job": 1}
    if "rusage tmp" in draft.notes:
        each, per = draft.notes["rusage tmp"]
        wanted["disk"] = each * shares[per]
    each, per = draft.notes.get("rusage mem", (None, "job"))
    if each:
        by_host = "memory_per_node" if nodes else "memory"
        wanted[{"task": "memory_per_cpu", "host": by_host, "job": "memory"}[per]] = each
    if (limit := draft.notes.get("memory limit")) or each:
        _set_limit(draft, each and each * shares[per], limit, slots)


def _site(draft: ScriptDraft) -> LsfSettings:
    return draft.settings if isinstance(draft.settings, LsfSettings) else LsfSettings()


def _size(text: str, draft: ScriptDraft) -> int:
    unit = _site(draft).unit_for_limits
    found = re.fullmatch(r"(?i)[0-9]{1,15}(?:\.[0-9]+)?([KMGTP]B?)?", text)
    if not found or not (size := read_size(text, (unit or "MB")[0].lower())):
        raise ValueError(f"{text!r:.80} is not a size such as 500MB or 4GB")
    if not (found[1] or draft.settings):
        draft.notices.append("sizes with no unit were taken for MB; each LSF site sets its own")
    return size


def _read_requirement(text: str, draft: ScriptDraft) -> None:
    bare = _SECTION.sub("", text).strip()
    if "{" in bare and draft.settings and "R" not in draft.native:  # compound, or alternatives
        draft.native["R"] = text
        return
    if set(bare) & set("[]{}"):
        raise ValueError(f"{text!r:.80} is not a simple requirement, as in span[hosts=1]")
    for section, body in [*([("select", bare)] if bare else []), *_SECTION.findall(text)]:
        if section == "select":
            # Its syntax means nothing to another scheduler.
            values, key = (
                (draft.resources, "constraint") if draft.settings else (draft.native, "R.select")
            )
            values[key] = f"({values[key]}) && ({body})" if key in values else body
        elif section == "span":
            draft.notes["-R.span"] = body
        elif section == "rusage":
            draft.notes["-R.rusage"] = ",".join(filter(None, (draft.notes.get("-R.rusage"), body)))
            _read_usage(body.replace(" ", ""), draft)
        else:
            draft.native[f"R.{section}"] = body


def _read_usage(text: str, draft: ScriptDraft) -> None:
    """A duration is for all of the resources between two commas, so those stay together."""
    for part in [text] if "||" in text else text.split(","):
        if re.search(r"\|\||\(|\b(?:duration|decay|threshold)=", part):
            draft.native["R.rusage"] = ",".join(filter(None, (draft.native.get("R.rusage"), part)))
        else:
            for entry in part.split(":"):
                _read_amount(entry, draft)


def _read_amount(entry: str, draft: ScriptDraft) -> None:
    if not (found := re.fullmatch(r"(\w+)=([^=]+?)(?:/(task|host|job))?", entry)):
        raise ValueError(f"{entry!r:.80} in rusage is not of the form NAME=AMOUNT")
    name, amount, per = found.groups()
    site = _site(draft)
    if name in ("mem", "tmp"):
        usual = "task" if site.reserve_per_task else "host"
        draft.notes[f"rusage {name}"] = _size(amount, draft), per or usual
    elif name in site.licences and not per:
        draft.resources.setdefault("licences", {})[name] = parse_integer(amount)
    else:
        draft.native[f"rusage.{name}"] = entry.partition("=")[2]


def _read_gpus(text: str, draft: ScriptDraft) -> bool:
    asked = {name: value for name, _, value in (each.partition("=") for each in text.split(":"))}
    if not (count := re.fullmatch(r"([0-9]+)(?:/host)?", asked.pop("num", ""))):
        return False
    draft.resources["gpus_per_node"] = parse_integer(count[1])
    if "gmodel" in asked:
        draft.resources["gpu_type"] = asked.pop("gmodel")
    draft.native |= {f"gpu.{name}": value for name, value in asked.items()}
    return True


def _read_priority(asked: int, draft: ScriptDraft) -> bool:
    """The JSDL filter's scale, backwards. One with more steps than ours cannot be undone."""
    highest = _site(draft).max_user_priority or 0
    if not asked <= highest <= 2 * _HIGHEST_PRIORITY:
        return False
    default = highest // 2
    steps = highest - default if asked >= default else default - 1
    draft.resources["priority"] = int((asked - default) * _HIGHEST_PRIORITY / steps)
    return True


def _set_span(draft: ScriptDraft, slots: int) -> int | None:
    """The number of hosts, if that is fixed."""
    span = draft.notes.get("-R.span", "").replace(" ", "")
    found = re.fullmatch(r"(ptile|block)=([1-9][0-9]{0,9})", span)
    kind, size = (found[1], int(found[2])) if found else ("", 0)
    if slots == 1 or span == "hosts=1" or size >= slots:
        draft.resources["nodes"] = 1
    elif kind == "ptile" and not slots % size:
        draft.resources["nodes"] = slots // size
    elif kind == "block" and not slots % size:
        draft.resources |= {"tasks": slots // size, "cpus_per_task": size}
    elif span and not draft.job.resources.nodes:
        draft.native["R.span"] = span
    return draft.resources.get("nodes")


def _set_limit(draft: ScriptDraft, reserved: int | None, limit: int | None, slots: int) -> None:
    """LSF has a reservation and a limit, where a job has one amount of memory for both."""
    wanted, given = draft.resources, draft.job.resources
    if given.memory or given.memory_per_node or given.memory_per_cpu:
        return
    if draft.settings is None:
        if limit and limit > (reserved or 0):
            wanted |= {"memory": limit, "memory_per_node": None}
        if slots > 1 or (limit and reserved and limit != reserved):
            draft.notices.append(
                "the job's memory is the greater of -M and of rusage[mem=] for each host"
            )
    elif limit:
        is_strict = draft.notes["-M"].endswith("!")
        if not reserved:
            wanted["memory"] = limit
        if is_strict or limit != (reserved or limit):
            draft.native["M"] = f"{-(-limit >> 20)}MB{'!' * is_strict}"
