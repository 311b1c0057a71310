"""`#SBATCH` lines, as the fields of a job."""

import re
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence

from besgate.hookspecs import Dialect, ScriptDraft, parse_integer
from besgate_slurm import command_line, variables
from besgate_slurm.variables import options_in

_Reader = Callable[[ScriptDraft, str], bool]
"""False for a value that no field can hold, which then goes through as a native option."""

_STREAMS = {"input": "stdin", "output": "stdout", "error": "stderr"}
_NO_INDEX = "4294967294"
_WARNING_SECONDS = 60
_WARNING_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU", "URG", "CONT")
_IGNORED = ("URG", "CONT")  # by default, and so the job script cannot pass them on
_NICE, _NICEST = 100, 1000
# The options that are native for some values, with the fields that override them all the same.
_OVERRIDDEN_BY = {
    "time": {"wall_time"},
    "nodes": {"nodes"},
    "mem": {"memory", "memory_per_node", "memory_per_cpu"},
    "mem-per-cpu": {"memory", "memory_per_node", "memory_per_cpu"},
    "mem-per-gpu": {"memory", "memory_per_node", "memory_per_cpu"},
    "tmp": {"disk", "disk_per_node"},
    "gpus": {"gpus_per_node"},
    "gpus-per-node": {"gpus_per_node"},
    "nice": {"priority"},
    "exclusive": {"exclusive"},
}
_COUNTS_NODES = {"nodes", "nodelist", "nodefile", "gpus"}
"""The native options by which Slurm works out the number of nodes itself."""


class SlurmDialect(Dialect):
    name = "slurm"
    prefix = "#SBATCH"
    passes_on = frozenset({"variables", "limits", "umask"})

    def options_in(
        self, variables: Mapping[str, str], draft: ScriptDraft
    ) -> Iterable[tuple[str, Sequence[str]]]:
        return options_in(variables, draft)

    def words(self, text: str) -> Sequence[str]:
        return command_line.split(text)

    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        for name, value in command_line.options(words):
            earlier = draft.native.pop(name, None)
            if name == "mail-type" and earlier:  # the one option that adds up
                value = f"{earlier},{value}"
            is_field = name in _READERS and _READERS[name](draft, value)
            is_flag = name in command_line.FLAGS or name not in command_line.KNOWN
            if not is_field and (value or is_flag):
                draft.native[name] = value

    def finish(self, draft: ScriptDraft) -> None:
        _settle_native(draft)
        _settle_signal(draft)
        names = {option: draft.notes[option] for option in _STREAMS if option in draft.notes}
        if draft.has_directory:
            names.setdefault(
                "output", "slurm-%A_%a.out" if draft.index_variable else "slurm-%j.out"
            )
        for option, name in names.items():
            draft.set_pattern(_STREAMS[option], _as_pattern(name, draft))
            if variable := re.search(r"\$\{?\w+\}?|%[0-9]*b", name.replace("%%", "")):
                draft.notices.append(f"{variable[0]:.80} stays as it is in the name of --{option}")
        if "output" in names and "error" not in names:
            draft.fields["stderr"] = "/dev/stdout"
        variables.export(draft)
        variables.set_for_script(draft)


def _settle_native(draft: ScriptDraft) -> None:
    native, given = draft.native, draft.job.resources
    for name, fields in _OVERRIDDEN_BY.items():
        if fields & given.requested():
            native.pop(name, None)
    # As a field, it would fix the number of nodes.
    counts = {*draft.resources, *given.requested()}
    is_open = "nodes" in native or (
        native.keys() & _COUNTS_NODES and not counts & {"nodes", "tasks"}
    )
    nodes, tasks, each = (draft.resources.get(n, 0) for n in ("nodes", "tasks", "tasks_per_node"))
    if each and (is_open or 0 < nodes * each < tasks) and not given.tasks_per_node:
        native["ntasks-per-node"] = str(draft.resources.pop("tasks_per_node"))
    if 0 < tasks < nodes and not given.requested() & {"nodes", "tasks"}:
        draft.resources["nodes"] = tasks
        draft.notices.append(f"{tasks} tasks cannot use {nodes} nodes, so the job gets {tasks}")
    if draft.settings and draft.fields.get("hold"):
        draft.notices.append("Slurm will not have the job until `besgate release`")
    if re.search("[0-9]", native.get("dependency", "")):
        draft.notices.append("--dependency takes Slurm's ids, which are not besgate's")


def _settle_signal(draft: ScriptDraft) -> None:
    """Slurm knows the time limit best, so the fields are for where it cannot send the signal."""
    if not (text := draft.notes.get("signal")):
        return
    found = re.fullmatch(r"B:(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", text.upper())
    name = found and (signal.Signals(int(found[1])).name[3:] if found[1].isdecimal() else found[1])
    seconds = int(found[2] or _WARNING_SECONDS) if found else 0
    by_slurm = draft.settings and draft.settings.allows_native("signal") and name not in _IGNORED
    if not by_slurm and name in _WARNING_SIGNALS and 0 < seconds < (draft.wanted.wall_time or 0):
        draft.fields |= {"warning_signal": name, "warning_time": seconds}
    elif not draft.job.warning_time:
        draft.native["signal"] = text


def _as_pattern(name: str, draft: ScriptDraft) -> str:
    index = draft.index_variable
    name = re.sub(r"^~(?=/)", "${HOME}", name.replace("$", "$$"))
    if "\\" in name:
        return name.replace("\\", "")
    numbers = {"j": "SLURM_JOB_ID", "J": "SLURM_JOB_ID", "a": index}
    numbers |= {"r": "SLURM_RESTART_COUNT", "S": "SLURM_JOB_SLUID"}
    numbers["A"] = draft.array_pattern.strip("${}") if index else "SLURM_JOB_ID"
    texts = {"%": "%", "u": "${USER}", "x": "${name}", "N": "${node}", "s": "batch", "a": _NO_INDEX}

    def replaced(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), 10), found[2]
        width = width or int(letter == "r")  # the variable is not set for a first run
        if variable := numbers.get(letter):
            return f"${{{variable}:{width}}}" if width else f"${{{variable}}}"
        return texts.get(letter, "0".zfill(width))  # the first node, and the first task

    return re.sub(r"%([0-9]{0,9})([%AaJjNnrSstux])", replaced, name)


def _resource(field: str, convert: Callable[[str], object] = lambda text: text or None) -> _Reader:
    """`convert` gives None for a value that the field cannot hold."""

    def read(draft: ScriptDraft, text: str) -> bool:
        draft.resources.pop(field, None)
        if (value := convert(text)) is not None:
            draft.resources[field] = value
        return value is not None

    return read


def _field(name: str, convert: Callable[[str], object] = str) -> _Reader:
    def read(draft: ScriptDraft, text: str) -> bool:
        draft.fields[name] = convert(text)
        return True

    return read


def _stream(option: str) -> _Reader:
    def read(draft: ScriptDraft, name: str) -> bool:
        draft.notes[option] = "/dev/null" if name.lower() == "none" else name
        return True

    return read


def _nodes(text: str) -> int | None:
    if re.fullmatch(r"[0-9-]+[,:kKmM][0-9,:kKmM-]*", text):
        return None  # a choice of sizes, or thousands
    least, _, most = text.partition("-")
    return parse_integer(least) if parse_integer(least) == parse_integer(most or least) else None


def _size(text: str) -> int | None:
    """0 is all that the node has."""
    if not (size := re.fullmatch(r"([0-9]{1,15})(?:([KMGT])B?)?", text.upper())):
        raise ValueError(f"{text!r:.80} is not a size such as 500M or 4G")
    return int(size[1]) << 10 * (1 + "KMGT".index(size[2] or "M")) or None


def _time(text: str) -> int | None:
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return None
    if not (found := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise ValueError(f"{text!r:.80} is not a time such as 30, 1:30:00 or 2-12")
    clock = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(clock) == 3 else (60, 1)
    seconds = sum(count * unit for count, unit in zip(clock, units, strict=False))
    return int(found[1] or 0) * 86400 + seconds or None


def _priority(nice: str) -> int | None:
    if not re.fullmatch(r"(?:[+-]?[0-9]{1,10})?", nice):
        raise ValueError(f"{nice!r:.80} is not a whole number")
    return -int(nice or _NICE) if 0 <= int(nice or _NICE) <= _NICEST else None


def _licences(text: str) -> dict[str, int] | None:
    each = [re.fullmatch(r"(\w[\w.@+-]*)(?::([1-9][0-9]*))?", part) for part in text.split(",")]
    return {f[1]: int(f[2] or 1) for f in each if f} if all(each) else None


def _gpus(prefix: str) -> _Reader:
    option = "gpus-per-node" if prefix else "gres"

    def read(draft: ScriptDraft, text: str) -> bool:
        if draft.notes.pop(option, None) and not draft.notes.keys() & {"gpus-per-node", "gres"}:
            del draft.resources["gpu_type"], draft.resources["gpus_per_node"]  # the last one counts
        found = re.fullmatch(r"gpu(?::([^:,]*[^\d:,][^:,]*))?(?::([1-9][0-9]*))?", prefix + text)
        if found:
            draft.resources |= {"gpu_type": found[1], "gpus_per_node": int(found[2] or 1)}
            draft.notes[option] = text
        return found is not None

    return read


def _array(draft: ScriptDraft, text: str) -> bool:
    draft.set_array(variables.INDEX, text)
    return True


def _noted(option: str) -> _Reader:
    """For `finish`, as only the last counts."""

    def read(draft: ScriptDraft, text: str) -> bool:
        draft.notes[option] = text
        return True

    return read


def _requeue(draft: ScriptDraft, how: str) -> bool:
    draft.fields["rerunnable"] = True
    draft.native.pop("no-requeue", None)
    return not how


def _no_requeue(draft: ScriptDraft, _: str) -> bool:
    """Slurm then refuses even its owner's requeue."""
    draft.fields["rerunnable"] = False
    draft.native.pop("requeue", None)
    passes = draft.settings is not None and draft.settings.allows_native("no-requeue")
    return draft.job.rerunnable or not passes


def _open_mode(draft: ScriptDraft, mode: str) -> bool:
    if (letter := mode[:1].lower()) not in ("a", "t"):
        raise ValueError(f"{mode!r:.80} is neither append nor truncate")
    draft.fields["append_output"], draft.notes["open-mode"] = letter == "a", letter
    return True


def _as_ever(_: ScriptDraft, __: str) -> bool:
    """What besgate does anyway."""
    return True


_READERS: dict[str, _Reader] = {
    "account": _resource("project"),
    **{name: _resource(name) for name in ("qos", "constraint")},
    "partition": _resource("queue"),
    "time": _resource("wall_time", _time),
    "nodes": _resource("nodes", _nodes),
    "ntasks": _resource("tasks", parse_integer),
    "ntasks-per-node": _resource("tasks_per_node", parse_integer),
    "cpus-per-task": _resource("cpus_per_task", parse_integer),
    "mincpus": _resource("cpus_per_node", parse_integer),
    "mem": _resource("memory_per_node", _size),
    "mem-per-cpu": _resource("memory_per_cpu", _size),
    "tmp": _resource("disk_per_node", _size),
    "exclusive": _resource("exclusive", lambda whose: None if whose else True),
    "nice": _resource("priority", _priority),
    "licenses": _resource("licences", _licences),
    "gres": _gpus(""),
    "gpus-per-node": _gpus("gpu:"),
    "job-name": _field("name"),
    "chdir": _field("working_directory"),
    "hold": _field("hold", lambda _: True),
    "requeue": _requeue,
    "no-requeue": _no_requeue,
    "open-mode": _open_mode,
    **{option: _stream(option) for option in _STREAMS},
    "array": _array,
    **{option: _noted(option) for option in ("export", "get-user-env", "signal")},
    **dict.fromkeys(("parsable", "quiet", "ignore-pbs"), _as_ever),
}
