"""`#PBS` lines as Torque reads them, as the fields of a job."""

import re
import shlex
from collections.abc import Mapping

from besgate.hookspecs import PosixBatchDialect, ScriptDraft, keep_as_written, parse_integer

_INDEX = "PBS_ARRAYID"
SIZE_OPTIONS = ("l.nodes", "l.procs", "l.ncpus", "l.mem", "l.pmem", "l.file")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})?", re.ASCII)


class TorqueDialect(PosixBatchDialect):
    name = "torque"
    prefix = "#PBS"
    extra_options = "b:d:D:EfF:i:IK:L:nP:t:T:w:xX"

    def read_option(self, name: str, value: str, draft: ScriptDraft) -> None:
        if name in SIZE_OPTIONS:
            if not re.fullmatch(r"[^,\s]+", value):
                raise ValueError(f"-l {name[2:]} needs one value")
            draft.notes[name] = value
        match name:
            case "t":
                draft.set_array(_INDEX, value)
            case "d":
                draft.fields["working_directory"] = value
            case "w":
                draft.environment["PBS_O_WORKDIR"] = value
            case "F":
                draft.fields["arguments"] = shlex.split(value)
            case "n" if draft.settings is None:
                draft.resources["exclusive"] = True
            case "l.nodes":
                _read_nodes(value, draft)
            case "l.procs" | "l.ncpus":
                draft.notes[name.removeprefix("l.")] = parse_integer(value)
            case "l.mem":
                draft.resources["memory"] = self.parse_size(value)
            case "l.pmem":
                draft.notes["pmem"] = self.parse_size(value)
            case "l.file":
                draft.resources["disk_per_node"] = self.parse_size(value)
            case "l.select" | "l.place":
                raise ValueError(f"Torque has no -l {name.removeprefix('l.')}; use -l nodes")
            case "b":
                pass  # it bears on the submit command alone
            case _:
                super().read_option(name, value, draft)

    def output_pattern(self, written: str, draft: ScriptDraft) -> str:
        """A node expands the job's variables in it."""

        def replaced(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return f"${{{name}}}" if name else "$$"

        return _VARIABLE.sub(replaced, re.sub(r"^~(?=/|$)", "${HOME}", written))

    def finish(self, draft: ScriptDraft) -> None:
        _set_totals(draft)
        keep_as_written(draft, {n: draft.notes[n] for n in SIZE_OPTIONS if n in draft.notes})
        index = draft.index_pattern
        suffix = f"-{index}" if index else ""
        self.set_outputs(draft, suffix=suffix)
        draft.set_variables(
            PBS_ARRAYID=index,
            PBS_JOBNAME="${name}" + suffix,
            PBS_O_INITDIR="${directory}" if "working_directory" in draft.fields else None,
        )
        super().finish(draft)


def read_sizes(options: Mapping[str, str], draft: ScriptDraft) -> None:
    for name, value in options.items():
        TorqueDialect().read_option(name, value, draft)
    _set_totals(draft)


def _read_nodes(text: str, draft: ScriptDraft) -> None:
    for earlier in ("nodes", "tasks", "gpus_per_node", "constraint"):  # which this one replaces
        draft.resources.pop(earlier, None)
    draft.native = {k: v for k, v in draft.native.items() if not re.match(r"(l\.)?nodes\b", k)}
    if draft.settings and re.search(r"[+#]|:(?!ppn=|gpus=)\w+=", text):
        draft.native["l.nodes"] = text
        return
    if set(text) & set("+#"):
        raise ValueError("-l nodes can have neither + nor #, as a job's nodes are all alike")
    words = text.split(":")
    nodes = parse_integer(words.pop(0)) if words[0].isdecimal() else 1
    counts, properties = {"ppn": 1, "gpus": 0}, []
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            properties.append(name)  # a node's name is one of its properties
        elif name in counts:
            counts[name] = parse_integer(value, 0 if name == "gpus" else 1)
        else:
            raise ValueError(f"{name:.80}= in -l nodes is neither ppn nor gpus")
    draft.resources |= {"nodes": nodes, "tasks": nodes * counts["ppn"]}
    if counts["gpus"]:
        draft.resources["gpus_per_node"] = counts["gpus"]
    if properties and draft.settings is None:
        draft.native |= {f"nodes.{name}": "" for name in properties}
    elif properties:
        draft.resources["constraint"] = ":".join(properties)


def _set_totals(draft: ScriptDraft) -> None:
    """Those that have a field only where no other request has taken it."""
    notes, wanted = draft.notes, draft.resources
    for name, field in (("procs", "tasks"), ("ncpus", "cpus_per_task")):
        if name in notes and ("tasks" in wanted or "l.nodes" in draft.native):
            draft.native[f"l.{name}"] = str(notes[name])
        elif name in notes:
            wanted[field] = notes[name]
    if "pmem" in notes and ("memory" in wanted or "l.nodes" in draft.native):
        draft.native["l.pmem"] = f"{notes['pmem']}b"
    elif "pmem" in notes:
        wanted["memory_per_cpu"] = notes["pmem"]
