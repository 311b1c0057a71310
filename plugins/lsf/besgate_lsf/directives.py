"""`#BSUB` lines, as the fields of a job. `requests` has those for CPUs, memory and GPUs."""

import re
from collections.abc import Iterable, Mapping, Sequence

from besgate.hookspecs import Dialect, ScriptDraft, keep_as_written
from besgate_lsf import command_line, requests
from besgate_lsf.variables import INDEX, options_in, pass_on

_RESOURCES = {"q": "queue", "P": "project", "sla": "qos"}
_STREAMS = {"i": "stdin", "o": "stdout", "oo": "stdout", "e": "stderr", "eo": "stderr"}
_TAGGED = "in LSF the names of besgate's jobs end in a tag: write NAME.bg* for NAME"
_BY_NAME = re.compile(
    r"(?m)^(?![ \t]*#).*\bb(?:(?:jobs|kill|stop|resume|peek|hist|switch|requeue)\b.*\s-J"
    r"""|(?:sub|wait)\b.*\s-w(?![\s"']*\w+\((?:[0-9]|\$\{?LSB_JOBID)[^()]*\)["']))"""
)


class LsfDialect(Dialect):
    name = "lsf"
    prefix = "#BSUB"
    whole_script = True
    indented = True
    passes_on = frozenset({"variables", "umask"})

    def options_in(
        self, variables: Mapping[str, str], draft: ScriptDraft
    ) -> Iterable[tuple[str, Sequence[str]]]:
        return options_in(variables, draft)

    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        for name, value in command_line.options(words):
            if not (requests.read(name, value, draft) or _read_field(name, value, draft)):
                draft.native[name] = value

    def finish(self, draft: ScriptDraft) -> None:
        requests.set_resources(draft)
        keep_as_written(draft, requests.written(draft))
        pass_on(draft)
        _set_streams(draft)
        _set_variables(draft)
        if "w" in draft.native:
            draft.notices.append(f"-w takes LSF's ids, which are not besgate's, and {_TAGGED}")
        if draft.settings and _BY_NAME.search((draft.job.script or "").replace("\\\n", "")):
            draft.notices.append(f"the script may look for jobs by name, and {_TAGGED}")
        if re.search(r"(?m)^#[ \t]+BSUB[ \t]+-", draft.job.script or ""):
            draft.notices.append("lines that begin with '# BSUB' are only comments here")


def _read_field(name: str, value: str, draft: ScriptDraft) -> bool:
    match name:
        case "q" if len(value.split()) > 1:  # a choice of queues
            return False
        case "W" if "/" in value:  # on a host of that model
            return False
        case "q" | "P" | "sla":
            draft.resources[_RESOURCES[name]] = value
        case "W":
            draft.resources["wall_time"] = _seconds(value)
        case "x":
            draft.resources["exclusive"] = True
        case "J":
            _read_name(value, draft)
        case "Jd":
            draft.fields["description"] = value
        case "H":
            draft.fields["hold"] = True
        case "r" | "rn":
            draft.fields["rerunnable"] = name == "r"
        case "wa":
            draft.fields["warning_signal"] = value
        case "wt":
            draft.fields["warning_time"] = _seconds(value)
        case "i" | "o" | "oo" | "e" | "eo":
            draft.notes[_STREAMS[name]] = value
            draft.notes[f"appends to {_STREAMS[name]}"] = name in ("o", "e")
        case "cwd":
            draft.fields["working_directory"] = _directory(value)
        case "env" | "L" | "ul":
            draft.notes[f"-{name}"] = value
        case _:
            return False
    return True


def _seconds(text: str) -> int:
    found = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text)
    if not found or not (minutes := int(found[1] or 0) * 60 + int(found[2])):
        raise ValueError(f"{text!r:.80} is not a time in minutes, such as 90 or 1:30")
    return minutes * 60


def _read_name(text: str, draft: ScriptDraft) -> None:
    name, bracket, indices = text.partition("[")
    if name:
        draft.fields["name"] = name
    if bracket:
        draft.notes["last range"] = draft.set_array(INDEX, indices)[-1]


def _directory(text: str) -> str:
    path = re.sub(r"^(?:%H|\$HOME)(?=/|$)", "~", text)
    if set(path) & set("%$"):
        raise ValueError(f"{text!r:.80} must be known before the job starts; write it out")
    return path


def _job_id(draft: ScriptDraft) -> str:
    return draft.array_pattern if draft.index_variable else "${native_id}"


def _index(draft: ScriptDraft) -> str:
    return draft.index_pattern or "0"


def _from_home(pattern: str) -> str:
    return re.sub(r"^~(?=/|$)", "${HOME}", pattern)


def _set_streams(draft: ScriptDraft) -> None:
    job, index = _job_id(draft), _index(draft)
    paths = {
        stream: _from_home(path.replace("$", "$$")).replace("%J", job).replace("%I", index)
        for stream in ("stdin", "stdout", "stderr")
        if (path := draft.notes.get(stream))
    }
    default = f"{job}_{index}" if draft.index_variable else job
    if "stdin" in paths:
        draft.set_pattern("stdin", paths["stdin"])
    if "stdout" in paths:  # or else LSF would mail it, and besgate keeps it with the job
        draft.set_output("stdout", paths["stdout"], f"{default}.out")
    if paths.keys() & {"stdout", "stderr"}:
        draft.set_output("stderr", paths.get("stderr", "/dev/stdout"), f"{default}.err")
    appends = {draft.notes[f"appends to {stream}"] for stream in paths.keys() - {"stdin"}}
    draft.fields["append_output"] = any(appends)
    if len(appends) > 1:
        draft.notices.append("both output files are added to, as only one was to be overwritten")


def _set_variables(draft: ScriptDraft) -> None:
    """Those that LSF would set otherwise for besgate's job script, or that nobody else sets."""
    indices = None if draft.job.sweep else draft.notes.get("last range")
    draft.set_variables(
        LS_SUBCWD=draft.submit_directory,
        LS_EXECCWD="${directory}",
        LSB_JOBNAME=f"${{name}}[{_index(draft)}]" if draft.index_variable else "${name}",
        LSB_JOBINDEX=_index(draft),
        LSB_JOBINDEX_END=indices and indices.stop - 1,
        LSB_JOBINDEX_STEP=indices and indices.step,
    )
    if draft.settings is None:
        cpus = draft.wanted.total_cpus
        draft.set_variables(
            LSB_JOBID=_job_id(draft), LSB_DJOB_NUMPROC=cpus, LSB_MAX_NUM_PROCESSORS=cpus
        )
        for name in ("LSB_HOSTS", "LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE"):
            draft.notice_use(name, "this backend does not set")
    elif draft.index_variable:
        # In an array with other indices, LSF's own with LSB_JOBINDEX would name another member.
        draft.set_variables(LSB_JOBID=draft.array_pattern)
