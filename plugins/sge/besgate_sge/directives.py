"""`#$` lines, as the fields of a job. `requests` has those that depend on the site."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from besgate.hookspecs import Dialect, ScriptDraft, parse_integer
from besgate_sge import command_line, requests, submitting
from besgate_sge.command_line import yes
from besgate_sge.submitting import INDEX

_BOUNDS = ("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")
_STREAMS = {"i": "stdin", "o": "stdout", "e": "stderr"}
_HOLDS = ("hold_jid", "hold_jid_ad")
_LOWEST_PRIORITY, _LOWEST_IN_FIELD = -1023, -1000
_COMMANDS_THAT_DIFFER = {
    r"qresub\b": "qresub copies besgate's job script, which runs only once; use qsub $JOB_SCRIPT",
    r"script_file\b(?!=)": "the script_file of qstat -j is besgate's job script; use $JOB_SCRIPT",
    r"qrsh\b(?=.* -inherit)(?!.* -V\b)": "qrsh gets the job's variables only with its own -V",
}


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
        if draft.settings:
            draft.notices.extend(_differences(draft))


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
            draft.notes["cwd"] = True
        case "wd":
            draft.fields["working_directory"] = _fixed(re.sub(r"^\$HOME(?=/|$)", "~", value))
        case "S":
            draft.interpreter = _fixed(_for_any_host(value))
        case "v":
            draft.export(value.split(","))
        case "V":
            draft.export_all("-V")
        case "t":
            draft.notes["tasks"] = draft.set_array(INDEX, value)[0]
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
    return draft.array_pattern if draft.index_variable else "${native_id}"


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
    tasks = submitting.as_tasks(draft.indices) if draft.job.sweep else draft.notes.get("tasks")
    wanted = draft.wanted
    bounds = (tasks.start, tasks.stop - 1, tasks.step) if tasks else ("undefined",) * 3
    draft.set_variables(
        **dict(zip(_BOUNDS, bounds, strict=True)),
        SGE_TASK_ID=draft.index_pattern or "undefined",
        SGE_O_WORKDIR=draft.submit_directory,
        SGE_CWD_PATH="${directory}",
        JOB_NAME="${name}",
        REQUEST="${name}",
        REQNAME="${name}",
        SHELL=draft.interpreter,
        # With a task's number of the user's, the true id could name another of the array's tasks.
        JOB_ID=_job_id(draft) if draft.index_variable or not draft.settings else None,
        **{
            f"SGE_{stream.upper()}_PATH": _whole_path(draft, stream) for stream in _STREAMS.values()
        },
    )
    if draft.settings is None:
        draft.set_variables(
            NSLOTS=wanted.total_cpus,
            NHOSTS=wanted.nodes or (None if wanted.tasks else 1),
            SGE_O_HOME="${HOME}",
            SGE_O_LOGNAME="${USER}",
        )
        draft.notice_use("PE_HOSTFILE", "this backend does not set")


def _whole_path(draft: ScriptDraft, stream: str) -> str | None:
    """A pattern for the file of a stream, if that has been named."""
    said = draft.fields.get(stream)
    path, patterns = (
        (own, draft.job.patterns) if (own := getattr(draft.job, stream)) else (said, draft.patterns)
    )
    if path is None or stream in draft.job.relative_to:
        return None
    if (stream, path) == ("stderr", "/dev/stdout"):
        return _whole_path(draft, "stdout")
    pattern: str = path if stream in patterns else path.replace("$", "$$")
    return pattern if pattern.startswith(("/", "${HOME}")) else "${directory}/" + pattern


def _differences(draft: ScriptDraft) -> Iterator[str]:
    """Notices of what could give another result than under qsub."""
    job, wanted, text = draft.job, draft.wanted, draft.job.script or ""
    is_placed = job.working_directory or "working_directory" in draft.fields or "cwd" in draft.notes
    if job.submit_directory and not is_placed:
        yield "the script starts in the current directory; without -cwd qsub would start it at home"
    own = submitting.interpreter_name(text)
    if draft.interpreter and text.startswith("#!") and own != PurePosixPath(draft.interpreter).name:
        yield "-S replaces the script's #! line, which a queue with unix_behavior would follow"
    if draft.name and not submitting.is_name(draft.name):
        yield f"Grid Engine allows no job the name {draft.name!r:.80}, so -hold_jid cannot use it"
    for words, remark in _COMMANDS_THAT_DIFFER.items():
        if re.search(rf"(?m)^[^#\n]*(?<![\w$]){words}", text):
            yield remark
    is_native = draft.index_variable == INDEX and submitting.as_tasks(draft.indices)
    if draft.index_variable and not is_native:
        draft.notice_use("JOB_ID", "is no job's id, as -t cannot express this sweep")
        if (wanted.tasks or 1) > 1 and wanted.nodes != 1:
            yield "-t cannot express this sweep, so MPI cannot reach other nodes by qrsh -inherit"
