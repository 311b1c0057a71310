"""The variables that `bsub` takes for options, and what it passes on of its shell."""

import re
from collections.abc import Iterator, Mapping

import attrs

from besgate.backend import Inheritance
from besgate.hookspecs import ScriptDraft
from besgate.model import Surroundings

INDEX = "LSB_JOBINDEX"

_OPTIONS = {
    "LSB_DEFAULTQUEUE": "q",
    "LSB_DEFAULTPROJECT": "P",
    "LSB_DEFAULT_JOBGROUP": "g",
    "LSB_DEFAULT_USERGROUP": "G",
    "LSB_JOB_CWD": "cwd",
}
_NEVER_PASSED = re.compile(
    r"HOME|USER|TERM|TERMCAP|VIRTUAL_HOSTNAME|LS_JOBPID|LSF_VERSION"
    r"|LSB_(?:ACCT_MAP|EXIT_PRE_ABORT|EXIT_REQUEUE|EVENT_ATTRIB|HOSTS|INTERACTIVE\w*|JOBFILENAME"
    r"|JOBGROUP|JOBID|JOBNAME|JOB_STARTER|QUEUE|RESTART|TRAPSIGS|XJOB_SSH|SUB_\w+)"
)
_SET_ON_THE_HOST = re.compile(r"LSB?_\w+")
# The limits that -ul collects, each with the option that replaces it.
_LIMITS = {
    "core": "C",
    "cpu": "c",
    "data": "D",
    "fsize": "F",
    "nproc": "p",
    "stack": "S",
    "as": "v",
    "rss": "M",
    "nofile": None,
}


def options_in(variables: Mapping[str, str], draft: ScriptDraft) -> Iterator[tuple[str, list[str]]]:
    """These are only defaults."""
    job = draft.job
    given = {
        **draft.native,
        **job.native.get("lsf", {}),
        "P": draft.resources.get("project"),
        "cwd": draft.fields.get("working_directory") or not job.script,
    }
    given["q"] = given.get("q") or draft.resources.get("queue") or job.resources.queue
    for name, option in _OPTIONS.items():
        if variables.get(name) and not given.get(option):
            yield name, [f"-{option}", variables[name]]


def pass_on(draft: ScriptDraft) -> None:
    """Act on the last `-env`, and on `-L` and `-ul`."""
    if (text := draft.notes.get("-env")) is not None:
        entries = [each.strip() for each in re.findall(r"(?:'[^']*'|[^,])+", text)]
        (draft.export_all if "all" in entries else draft.export_none)("-env all")
        named = (each for each in entries if each not in ("all", "none") and each[:1] != "~")
        draft.export(re.sub(r"^(\w+=)'(.*)'$", r"\1\2", each) for each in named)
        left_out = {each[1:] for each in entries if each[:1] == "~"}
        if left_out and draft.surroundings:
            draft.surroundings = draft.surroundings.without(left_out)
        elif left_out:
            raise ValueError(f"~{min(left_out):.80} cannot be left out of the login environment")
    if "-L" in draft.notes:
        draft.export_none("-L")
    if "-ul" in draft.notes:
        _pass_limits(draft, draft.job.surroundings)


def _pass_limits(draft: ScriptDraft, shell: Surroundings | None) -> None:
    """`bsub` itself would take those of the service."""
    if not (shell and draft.surroundings):
        draft.notices.append("-ul has no shell's limits to pass on")
        return
    given = {*draft.native, *(["M"] if "-M" in draft.notes else [])}
    limits = {
        name: value
        for name, value in shell.limits.items()
        if name in _LIMITS and _LIMITS[name] not in given and value >= 0
    }
    draft.surroundings = attrs.evolve(draft.surroundings, limits=limits)


def inheritance(whole: Inheritance) -> Inheritance:
    """LSF's own variables outrank those of a job that this one is submitted from."""
    defaults = {n: v for n, v in whole.defaults.items() if not _NEVER_PASSED.fullmatch(n)}
    overrides = {n: v for n, v in whole.overrides.items() if not _NEVER_PASSED.fullmatch(n)}
    for name in list(filter(_SET_ON_THE_HOST.fullmatch, overrides)):
        defaults[name] = overrides.pop(name) or ""
    if "LD_LIBRARY_PATH" in defaults:  # a host can set it, to LSF's own libraries
        overrides["LD_LIBRARY_PATH"] = defaults.pop("LD_LIBRARY_PATH")
    return attrs.evolve(whole, defaults=defaults, overrides=overrides)
