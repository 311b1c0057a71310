"""`#$` lines, as the fields of a job. `requests` has those that depend on the site."""

import re
from collections.abc import Sequence

from besgate.hookspecs import Dialect, ScriptDraft, parse_integer
from besgate_sge import command_line, requests
from besgate_sge.command_line import yes

_INDEX = "SGE_TASK_ID"
_BOUNDS = ("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")
_STREAMS = {"i": "stdin", "o": "stdout", "e": "stderr"}
_HOLDS = ("hold_jid", "hold_jid_ad")
_LOWEST_PRIORITY, _LOWEST_IN_FIELD = -1023, -1000


class SgeDialect(Dialect):
    name = "sge"
    prefix = "#$"
    whole_script = True

    def words(self, text: str) -> Sequence[str]:
        return super().words(text.partition("#")[0])  # even within a word

    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        for name, value in command_line.options(words):
            if not (_read_request(name, value, draft) or _read_field(name, value, draft)):
                _read_native(name, value, draft)

    def finish(self, draft: ScriptDraft) -> None:
        requests.set_resources(draft)
        if not draft.index_variable:
            draft.fields.pop("max_concurrent", None)  # qsub too takes -tc for a plain job
        _set_streams(draft)
        _set_variables(draft)


def _read_request(name: str, value: str, draft: ScriptDraft) -> bool:
    soft = "soft." if draft.notes.get("soft") else ""
    match name:
        case "clear":  # of the lines before; as a native option, of the site's defaults too
            for said in (
                draft.fields,
                draft.resources,
                draft.environment,
                draft.native,
                draft.notes,
            ):
                said.clear()
            draft.interpreter = None
            return False
        case "soft" | "hard":
            draft.notes["soft"] = name == "soft"
        case "l":
            for request in re.findall(r"[^\s,]+", value):
                resource, equals, amount = request.partition("=")
                draft.native[f"{soft}l.{resource}"] = amount if equals else "true"
            requests.take_plain(draft)
        case "q":
            values, key = (draft.native, "soft.q") if soft else (draft.resources, "queue")
            values[key] = ",".join(filter(None, (values.get(key), value)))
        case "pe":
            draft.notes["pe"] = requests.parallel(value)
        case "A" | "P" if requests.is_project(name, draft):
            draft.resources["project"] = value
            draft.notes["charged by"] = name
        case "p" if _LOWEST_IN_FIELD <= parse_integer(value, _LOWEST_PRIORITY) <= 0:
            draft.resources["priority"] = int(value)
        case _:
            return False
    return True


def _read_field(name: str, value: str, draft: ScriptDraft) -> bool:
    match name:
        case "N":
            draft.fields["name"] = value
        case "h":
            draft.fields["hold"] = True
        case "r":
            draft.fields["rerunnable"] = yes(value)
        case "i" | "o" | "e":
            draft.notes[_STREAMS[name]] = _for_any_host(value)
        case "j":
            draft.notes["join"] = yes(value)
        case "cwd":
            draft.fields.pop("working_directory", None)
        case "wd":
            draft.fields["working_directory"] = _fixed(re.sub(r"^\$HOME(?=/|$)", "~", value))
        case "S":
            draft.interpreter = _fixed(_for_any_host(value))
        case "v":
            draft.export(value.split(","))
        case "V":
            draft.export_all("-V")
        case "t":
            draft.notes["tasks"] = draft.set_array(_INDEX, value)[0]
        case "tc":
            draft.fields["max_concurrent"] = parse_integer(value, 0) or None
        case "now" | "sync":
            return not yes(value)
        case _:
            return name in ("b", "C", "shell", "terse")  # they do nothing to a script's job
    return True


def _read_native(name: str, value: str, draft: ScriptDraft) -> None:
    if name in _HOLDS and any(job.isdecimal() for job in value.split(",")):
        draft.notices.append(f"-{name} takes Grid Engine's ids, which are not besgate's")
    if name == "ac":
        for variable, _, text in (entry.partition("=") for entry in value.split(",")):
            draft.native[f"ac.{variable}"] = text
    elif name in (*_HOLDS, "m", "M", "masterq") and name in draft.native:
        draft.native[name] += value if name == "m" else f",{value}"
    else:
        draft.native[name] = value


def _for_any_host(path: str) -> str:
    if "," in path or path.find(":") > 0:
        raise ValueError(f"{path!r:.80} is a path for some hosts only")
    return path.removeprefix(":")


def _fixed(path: str) -> str:
    if "$" in path:
        raise ValueError(f"{path!r:.80} must be known before the job starts; write it without $")
    return path


def _job_id(draft: ScriptDraft) -> str:
    """An array's members need not be in one native array."""
    return "${id}" if draft.index_variable else "${native_id}"


def _as_pattern(path: str, draft: ScriptDraft) -> str:
    values = {
        "HOME": "${HOME}",
        "USER": "${USER}",
        "JOB_ID": _job_id(draft),
        "JOB_NAME": "${name}",
        "HOSTNAME": "${node}",
        "TASK_ID": draft.index_pattern or "0",
    }
    if found := re.search(rf"\$(?!{'|'.join(values)})\{{?\w+\}}?", path):
        known = ", $".join(values)
        draft.notices.append(f"{found[0]:.80} stays as it is in a file's name, unlike ${known}")
    path = re.sub(r"^~(?=/|$)", "$HOME", path)
    return re.sub(rf"\$({'|'.join(values)})?", lambda found: values.get(found[1], "$$"), path)


def _set_streams(draft: ScriptDraft) -> None:
    paths = {s: _as_pattern(draft.notes[s], draft) for s in _STREAMS.values() if s in draft.notes}
    job = _job_id(draft) + (f".{draft.index_pattern}" if draft.index_variable else "")
    if "stdin" in paths:
        draft.set_pattern("stdin", paths["stdin"])
    draft.set_output("stdout", paths.get("stdout"), f"${{name}}.o{job}")
    errors = "/dev/stdout" if draft.notes.get("join") else paths.get("stderr")
    draft.set_output("stderr", errors, f"${{name}}.e{job}")
    draft.fields["append_output"] = True


def _set_variables(draft: ScriptDraft) -> None:
    """Those that Grid Engine would set otherwise for besgate's job script, or that nobody sets."""
    tasks, wanted = None if draft.job.sweep else draft.notes.get("tasks"), draft.wanted
    bounds = (tasks.start, tasks.stop - 1, tasks.step) if tasks else ("undefined",) * 3
    draft.set_variables(
        **dict(zip(_BOUNDS, bounds, strict=True)),
        SGE_TASK_ID=draft.index_pattern or "undefined",
        SGE_O_WORKDIR=draft.submit_directory,
        SGE_CWD_PATH="${directory}",
        JOB_NAME="${name}",
        REQUEST="${name}",
    )
    if draft.settings is None:
        draft.set_variables(
            JOB_ID=_job_id(draft),
            NSLOTS=wanted.total_cpus,
            NHOSTS=wanted.nodes or (None if wanted.tasks else 1),
            SGE_O_HOME="${HOME}",
            SGE_O_LOGNAME="${USER}",
        )
        draft.notice_use("PE_HOSTFILE", "this backend does not set")
    elif draft.index_variable:
        draft.notice_use("JOB_ID", "need not be the same for every member, nor as in file names")
        if (wanted.tasks or 1) > 1 and wanted.nodes != 1:
            draft.notices.append(
                "qrsh -inherit, with which MPI reaches other nodes, may fail in an array, "
                "as $SGE_TASK_ID has the script's index and not Grid Engine's"
            )
