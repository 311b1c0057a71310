"""The base of a dialect whose directives are the options of POSIX's `qsub`."""

import getopt
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from besgate.backend import read_seconds
from besgate.hookspecs.dialects import Dialect, ScriptDraft, parse_integer
from besgate.model.resources import MAX_PRIORITY

_OPTIONS = "a:A:c:C:e:hj:k:l:m:M:N:o:p:q:r:S:u:v:VW:z"
_STREAMS = {"o": "stdout", "e": "stderr"}
_LOWEST_PRIORITY = -1024
_WORD_BYTES = 8
_BY_NAME = re.compile(r"(?m)^(?![ \t]*#)(?:.*\bqselect\b.*\s-N|(?=.*\bqstat\b).*_JOBNAME\b)")


class PosixBatchDialect(Dialect):
    """Reads the options that POSIX gives `qsub`. A subclass adds its scheduler's in
    `read_option`."""

    indented = True
    logs_in = True
    extra_options: ClassVar[str]
    """The scheduler's options beyond POSIX's, as `getopt` takes them."""

    def options_in(
        self, variables: Mapping[str, str], draft: ScriptDraft
    ) -> Iterable[tuple[str, Sequence[str]]]:
        name = f"{self.prefix.removeprefix('#')}_DPREFIX"
        if draft.job.script and variables.get(name, self.prefix) != self.prefix:
            draft.notices.append(f"only {self.prefix} lines were read, whatever ${name} says")
        return ()

    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        try:
            options, rest = getopt.getopt(list(words), _OPTIONS + self.extra_options)
        except getopt.GetoptError as error:
            raise ValueError(f"{error.msg:.120}") from None
        if rest:
            raise ValueError(f"{rest[0]!r:.80} is not an option of qsub")
        for option, value in options:
            if option not in ("-l", "-W"):
                self.read_option(option[1:], value, draft)
                continue
            # Of -W, only NAME= begins another entry. A resource needs no value: `-l wd`.
            entries = _entries(value) if option == "-l" else re.split(r",(?=\s*\w+=)", value)
            for entry in entries:
                name, equals, amount = entry.strip().partition("=")
                needs_value = equals or option == "-W"
                if not re.fullmatch(r"\w[\w.-]*", name) or (needs_value and not amount):
                    raise ValueError(f"{entry!r:.80} is not of the form NAME=VALUE")
                self.read_option(f"{option[1:]}.{name}", amount, draft)

    def read_option(self, name: str, value: str, draft: ScriptDraft) -> None:
        """Put one option into the draft. `name` is as the JSDL filter has it: `q` for -q, and
        `l.mem` for -l mem."""
        match name:
            case "N":
                draft.fields["name"] = value
            case "q":
                draft.resources["queue"] = value
            case "A":
                draft.resources["project"] = value
            case "l.walltime":
                draft.resources["wall_time"] = _seconds(value)
            case "p" if abs(parse_integer(value, _LOWEST_PRIORITY)) <= MAX_PRIORITY:
                draft.resources["priority"] = int(value)
            case "h":
                draft.fields["hold"] = True
            case "r":
                draft.fields["rerunnable"] = _one_of(value, "y", "n") == "y"
            case "o" | "e":
                draft.notes[_STREAMS[name]] = self.output_pattern(
                    _without_host(value, draft), draft
                )
            case "j":
                draft.notes["join"] = _one_of(value, "oe", "eo", "n")
            case "k" if re.fullmatch(r"[oed]+|n", value):
                draft.notes["keep"] = value
            case "S" if not set(value) & set("@,"):
                draft.interpreter = value
            case "u" if not set(value) & set("@,"):
                draft.fields["user"] = value
            case "v":
                draft.export(_entries(value))
            case "V":
                draft.export_all("-V")
            case "W.depend" if name in draft.native:
                draft.native[name] += f",{value}"
            case "C" | "z":
                pass  # they bear on the submit command alone
            case _:
                draft.native[name] = value

    @abstractmethod
    def output_pattern(self, written: str, draft: ScriptDraft) -> str:
        """The path that -o or -e gives, as a pattern."""

    def set_outputs(
        self, draft: ScriptDraft, *, suffix: str, in_directory: tuple[str, str] | None = None
    ) -> None:
        """For `finish`: send both streams where -o, -e, -j and -k say.

        `suffix` ends the default names of an array's files. `in_directory` has the names of the two
        files in a directory that the script gives. Without it, those are the default names, and
        `suffix` ends every name.
        """
        join, keep = draft.notes.get("join", "n"), draft.notes.get("keep", "")
        number = draft.array_pattern if draft.index_variable else "${native_number}"
        # Relative names start where the job was submitted, even if it runs elsewhere.
        start = f"{draft.submit_directory}/" if "working_directory" in draft.fields else ""
        for place, (letter, stream) in enumerate(_STREAMS.items()):
            path, default = draft.notes.get(stream), f"${{name}}.{letter}{number}"
            if join[1:] == letter:
                draft.fields[stream] = f"/dev/{_STREAMS[join[0]]}"
            elif letter in keep and "d" not in keep:
                draft.set_output(stream, "${HOME}/", default, suffix)
            elif path is None:
                draft.set_output(stream, start or None, default, suffix)
            else:
                path = path if re.match(r"(\$\{\w+\})?/", path) else start + path
                names = (in_directory[place], "") if in_directory else (default, suffix)
                draft.set_output(stream, path, *names)

    def finish(self, draft: ScriptDraft) -> None:
        """Set the variables that these schedulers share. A subclass calls this last, when it has
        set the resources, the outputs and any variables of its own."""
        stem, wanted = self.prefix.removeprefix("#"), draft.wanted
        variables: dict[str, object] = {"O_WORKDIR": draft.submit_directory, "JOBNAME": "${name}"}
        if draft.settings is None:
            variables |= {
                # The backend can be the other of these schedulers, so this must be no job's id.
                "JOBID": f"${{array_id}}[{draft.index_pattern}]"
                if draft.index_variable
                else "${native_id}",
                "O_HOME": "${HOME}",
                "O_LOGNAME": "${USER}",
                "ENVIRONMENT": f"{stem}_BATCH",
                "NP": wanted.total_cpus,
                "NUM_NODES": wanted.nodes,
                "NUM_PPN": wanted.nodes and wanted.total_cpus // wanted.nodes,
            }
            draft.notice_use(f"{stem}_NODEFILE", "this backend does not set")
        elif _BY_NAME.search((draft.job.script or "").replace("\\\n", "")):
            draft.notices.append(
                "the script looks for jobs by name, and in the scheduler the names of besgate's "
                "end in a dot and a tag; go by their ids"
            )
        if "W.depend" in draft.native:
            draft.notices.append("-W depend takes the scheduler's ids, which are not besgate's")
        draft.set_variables(**{f"{stem}_{name}": value for name, value in variables.items()})

    @staticmethod
    def parse_size(text: str) -> int:
        """The bytes in a size such as `4gb` or `512`. Raises `ValueError`."""
        found = re.fullmatch(r"([0-9]{1,18})([kmgtp]?)([bw]?)", text.lower())
        if not found or not int(found[1]):
            raise ValueError(f"{text!r:.80} is not a size such as 500mb or 4gb")
        power = " kmgtp".index(found[2] or " ")
        return int(found[1]) * (_WORD_BYTES if found[3] == "w" else 1) << 10 * power


def _entries(text: str) -> Iterator[str]:
    """Of a list with commas, which a value can have within a second pair of quotes."""
    for entry in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
        yield re.sub(r"""^(\w+=)(["'])(.*)\2$""", r"\1\3", entry.strip())


def _seconds(text: str) -> int:
    with_days = re.sub(r"^(\d+):(?=\d+:\d+:\d+$)", r"\1-", text)
    if not (seconds := read_seconds(with_days)):
        raise ValueError(f"{text!r:.80} is not a time such as 3600 or 1:30:00")
    return seconds


def _one_of(text: str, *choices: str) -> str:
    if text not in choices:
        raise ValueError(f"{text!r:.80} is not one of {', '.join(choices)}")
    return text


def _without_host(text: str, draft: ScriptDraft) -> str:
    """After a host's name, a relative path starts at home."""
    if not (found := re.fullmatch(r"([\w.-]+):(.*)", text)):
        return text
    draft.notices.append(f"output is written on the job's node, and not copied to {found[1]:.80}")
    return found[2] if found[2].startswith("/") else f"~/{found[2]}"
