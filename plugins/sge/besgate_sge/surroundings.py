"""What a job gets of its submitter's shell, by Grid Engine's rules and the site's configuration."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import attrs
from attrs import frozen

from besgate.backend import Inheritance, Submission, read_tail
from besgate_sge import command_line, submitting

_REQUEST_FILE, _MAX_FILE_BYTES = ".sge_request", 1 << 16
_NOTED = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
"""qsub passes each on as SGE_O_NAME."""
_ALWAYS_SET = re.compile(
    r"ARC|ENVIRONMENT|HOSTNAME|JOB_(ID|NAME|SCRIPT)|N(HOSTS|QUEUES|SLOTS)|QUEUE|REQNAME|REQUEST"
    r"|RESTARTED|TMP|TMPDIR|SGE_(O_\w+|TASK_\w+|STD\w+_PATH)"
)
_SET_FOR_SCRIPTS = ("HOME", "LOGNAME", "PWD", "SHELL", "USER")
_PROFILES = (".bash_profile", ".bash_login", ".bashrc", ".profile", ".zprofile")
# Grid Engine, a verifier or a prolog may set these, and then knows better than the submitter.
_SET_AT_TIMES = re.compile(r"SGE_\w+|PE|PE_HOSTFILE|\w+_VISIBLE_DEVICES|\w+_NUM_THREADS")
_OVERRIDDEN = {"e": "", "i": "", "o": "", "j": "y", "r": "y", "wd": "", "N": "", "t": ""}
"""Options of a default request that have no effect, by how their values begin."""

_Options = list[tuple[str, str]]


@frozen(kw_only=True)
class Start:
    """How Grid Engine would start a script that was given to qsub."""

    defaults: Mapping[Path, _Options]
    """The options in each file of default requests."""
    shell: str | None
    """The one that -S names, in the script or by default."""
    queues: Sequence[tuple[str, bool]]
    """For each queue that may run it: the shell, and whether that outranks the #! line."""
    login_shells: Sequence[str]
    has_group: bool

    @classmethod
    def of(cls, submission: Submission, site_file: Path, cluster: str, queues: str) -> "Start":
        """The last two are from `qconf -sconf` and `qconf -sq`."""
        folders = (Path(submission.environment["HOME"]), submitting.submit_directory(submission))
        defaults: dict[Path, _Options] = {}
        for file in (site_file, *(folder / _REQUEST_FILE for folder in folders if folder)):
            for option in _options_in(file) if file not in defaults else ():
                if option[0] == "clear":
                    defaults.clear()
                defaults.setdefault(file, []).append(option)
        if "clear" in submission.options:
            defaults.clear()
        last = dict(option for options in defaults.values() for option in options)
        assert submission.first_job
        shell = submission.first_job.environment.get("SHELL") or last.get("S")
        site, wanted = _settings(cluster), submission.options.get("q") or last.get("q") or "*"
        every = [_settings(text) for text in re.split(r"(?m)^(?=qname )", queues) if text.strip()]
        patterns = [name.partition("@")[0] for name in wanted.split(",")]
        some = [q for q in every if any(fnmatchcase(q.get("qname", ""), p) for p in patterns)]

        def start(queue: Mapping[str, str]) -> tuple[str, bool]:
            mode = queue.get("shell_start_mode", "NONE").partition(",")[0]
            mode = site.get("shell_start_mode", "") if mode.upper() == "NONE" else mode
            return shell or queue.get("shell", "/bin/sh").partition(",")[0], mode != "unix_behavior"

        return cls(
            defaults=defaults,
            shell=shell,
            queues=list(dict.fromkeys(map(start, some or every))),
            login_shells=re.split(r"[\s,]+", site.get("login_shells", "")),
            has_group=bool(
                re.search(r"(?i)USE_QSUB_GID(?!=(0|false))", site.get("execd_params", ""))
            ),
        )

    @property
    def logins(self) -> set[bool]:
        """Whether it is a login shell, for each way that it may start."""
        known = {is_used and Path(sh).name in self.login_shells for sh, is_used in self.queues}
        return known or {True, False}

    def values(self, option: str) -> list[str]:
        return [value for each in self.defaults.values() for name, value in each if name == option]

    def notices(self, submission: Submission, origin: Path) -> Iterator[str]:
        """Of what could give another result than under qsub, which runs in `origin`."""
        assert submission.first_job
        own = submitting.interpreter_name(submission.first_job.script or "")
        others = {shell for shell, is_used in self.queues if is_used and Path(shell).name != own}
        if others:
            yield f"{own} runs the script; qsub would use {min(others)}, unless -S names another"
        if len(self.logins) > 1:
            yield "the login profile is read, which qsub might not do: that depends on the queue"
        if True in self.logins:
            yield from _profile_notices(submission, own)
        for file, options in self.defaults.items():
            names = [
                f"-{name}"
                for name, value in options
                if name in _OVERRIDDEN and value.lower().startswith(_OVERRIDDEN[name])
            ]
            is_read = file.name != _REQUEST_FILE or file.parent in (
                origin,
                Path(submission.environment["HOME"]),
            )
            if not is_read:
                yield f"{file} applies only in part, as qsub cannot be run in its directory"
            elif names:
                yield f"{', '.join(names)} in {file} has no effect; put it in the script"


def _profile_notices(submission: Submission, interpreter: str) -> Iterator[str]:
    """Under qsub the script's own shell reads the profile, with all the job's variables set."""
    assert submission.first_job
    job, login = submission.first_job, submission.environment
    if (shell := Path(login["SHELL"]).name) != interpreter:
        yield f"the script gets the login profile of {shell}; under qsub, that of {interpreter}"
    text = "\n".join(_text_of(Path(login["HOME"], name)) for name in _PROFILES)
    kept = set(re.findall(r"(?m)^\s*(\w+)=", text))
    kept -= {*" ".join(re.findall(r"\bexport (.*)", text)).replace("=", " ").split(), "PATH"}
    used = set(re.findall(r"\$\{?(\w+)", job.script or ""))
    for name in sorted((kept & used) - set(re.findall(r"\b(\w+)=", job.script or ""))):
        yield f"the script uses ${name}, which it gets only if the login profile exports it"
    for name in sorted(job.environment.keys() & set(re.findall(r"\w+", text))):
        if not (_ALWAYS_SET.fullmatch(name) or name in _SET_FOR_SCRIPTS):
            yield f"the job's ${name} is set after the login profile, which names it too"


def _text_of(file: Path) -> str:
    try:
        return read_tail(file, _MAX_FILE_BYTES)
    except OSError:
        return ""


def _options_in(file: Path) -> _Options:
    options: _Options = []
    for line in _text_of(file).splitlines():
        with contextlib.suppress(ValueError):  # qsub will say what is wrong with it
            options += command_line.options(shlex.split(line.partition("#")[0]))
    return options


def _settings(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) +(.*\S)", re.sub(r"\\\n\s*", "", text)))


def inheritance(submission: Submission, start: Start | None) -> Inheritance:
    """Without a `start`, as for a command, the job gets all that its surroundings have."""
    assert submission.surroundings
    shell = submission.surroundings
    variables = shell.environment
    if start:
        named = (name for names in start.values("v") for name in names.split(","))
        has_all = shell.all_variables or bool(start.values("V"))
        shell = attrs.evolve(
            shell,
            all_variables=has_all,
            exported=(*shell.exported, *filter(str.isidentifier, named)),
        )
    whole = Inheritance.of(shell, submission.environment)
    # The rest outrank what the node's daemon has inherited, and hands down to its jobs.
    defaults = {
        name: text for name, text in whole.defaults.items() if _SET_AT_TIMES.fullmatch(name)
    }
    overrides = {name: text for name, text in whole.defaults.items() if name not in defaults}
    passed: dict[str, str | None] = {
        name: text
        for name, text in {**overrides, **whole.overrides}.items()
        if not (_ALWAYS_SET.fullmatch(name) or (start and name in _SET_FOR_SCRIPTS))
    }
    passed |= {f"SGE_O_{name}": variables.get(name) for name in _NOTED}
    passed |= {"SGE_O_HOST": host} if (host := variables.get("HOST") or shell.host) else {}
    defaults = {name: text for name, text in defaults.items() if not _ALWAYS_SET.fullmatch(name)}
    whole = attrs.evolve(whole, defaults=defaults, overrides=passed)
    if not start:
        return whole
    return attrs.evolve(
        whole,
        overrides=passed | ({"SHELL": start.queues[0][0]} if start.queues else {}),
        has_group=start.has_group,
        profile="after" if True in start.logins else None,
    )
