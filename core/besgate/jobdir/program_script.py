"""The script that prepares the job and becomes its program. It has all the user's text, quoted."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from besgate.backend import Inheritance
from besgate.backend.attempts import OUTPUT_UMASK, index_in
from besgate.jobdir import inputs, shell
from besgate.jobdir.job_script import logging_in, posix_shell
from besgate.jobdir.orders import Order, Setting
from besgate.jobdir.shell import NOT_STARTED, SHELL_OWNED, quote
from besgate.model import Job, Launch, Limits, paths, patterns
from besgate.model.codec import interpreter

_CPU_WARNING_SECONDS = 5
_DIRECT = Launch()
_NO_SECRETS = "the secret variables cannot be read or set"

# Above the ids that schedulers give out, and still within 32 bits, so that none wraps it round.
_NO_JOBS_IDS = range(4_230_000_000, 4_290_000_000)

# How another shell is handed what `_find_facts` has found.
_FACTS = '"$besgate_id" "$besgate_node" "$besgate_array"'
_TAKE_FACTS = "besgate_id=$1 besgate_node=$2 besgate_array=$3"
# A sandbox need not show the job's directory, so what stops the program there goes to its stderr.
_NOTE_ALOUD = """besgate_note() { besgate_obstacle=$1; }
trap 'printf "%s\\n" "$besgate_obstacle" >&2' EXIT"""

_PAD = """besgate_pad() {
    case $1 in *[!0-9]*) ;; *) while [ ${#1} -lt $2 ]; do set -- "0$1" $2; done ;; esac
    printf %s "$1"
}"""

_NEXT = "besgate_copy=$((besgate_copy + 1)); besgate_suffix=.$besgate_copy"
_FILE = '"$besgate_file$besgate_suffix"'

_BLOCK = """besgate_block=512
[ -z "$BASH_VERSION" ] || shopt -qo posix || besgate_block=1024"""


class Run:
    """One job, with what its script needs to know."""

    def __init__(
        self, order: Order, job: Job, setting: Setting, script: Path | None = None
    ) -> None:
        """`script` is a file that has the job's script, which its array's members share."""
        self.order, self.setting, self.script = order, setting, script
        self.jobdir, self.attempt, self.inherited = order.jobdir, order.attempt, setting.inheritance
        self.job, self.launch = paths.with_plain_paths(self.jobdir, job), order.launch or _DIRECT
        self.directory = paths.working_directory(self.jobdir, self.job)
        has_secrets = job.secret_environment or job.default_environment
        self.secrets = f"{order.variables_directory}/{shell.SECRETS}" if has_secrets else None

    def own_file(self, name: str) -> str:
        return quote(f"{self.jobdir}/{name}")


def program_script(run: Run) -> str:
    return "\n".join(_program_lines(run)) + "\n"


def _step(obstacle: str, command: str, status: int = NOT_STARTED) -> str:
    # The note comes first because a shell exits on the spot at some errors, and `exit` is one too.
    return f"besgate_note {quote(obstacle)}\n{command} || exit {status}"


def _program_lines(run: Run) -> Iterator[str]:
    job, launch = run.job, run.launch

    def placed(words: Sequence[str]) -> list[str]:
        return [word.replace(Launch.DIRECTORY, run.directory) for word in words]

    outer, container = placed((*launch.launcher, *launch.sandbox)), placed(launch.container)
    script = f"{run.jobdir}/script"
    if launch.sandbox or container:  # which need not show the job's directory
        script = f"./.besgate-script-{hashlib.sha256(run.jobdir.encode()).hexdigest()[:12]}"
    yield "set +eu"  # whatever the login profile chose
    yield "unset besgate_script"
    # The program must not run under a note that says otherwise, or fail under an empty one.
    note = run.own_file(f"start.{run.attempt}")
    give_up = f"{{ rm -f {note}; exit {NOT_STARTED}; }}"
    yield f'besgate_note() {{ printf %s "$1" >|{note} || {give_up}; }}'
    if job.patterns:
        yield _PAD
    prepare = list(_prepare(run, placed(launch.feeder)))
    if launch.sandbox:
        head = [_NOTE_ALOUD, _TAKE_FACTS, _PAD] if job.patterns else [_NOTE_ALOUD]
        if run.secrets:  # the sandbox need not show the file, and its arguments are public
            prepare.append(_step(_NO_SECRETS, f"exec 8<{quote(run.secrets)}"))
            read = 'besgate_secrets=$(cat <&8) && eval "$besgate_secrets" && exec 8<&-'
            head.append(_step(_NO_SECRETS, read))
        inside = (*head, *_write_script(job, script), *_own_lines(run, script, [], container))
        yield from prepare
        yield from _find_wrapper(outer)
        yield "besgate_note ''"
        yield " ".join(
            ["exec", *map(quote, outer), "/bin/sh -c", quote("\n".join(inside)), "sh", _FACTS]
        )
        return
    prepare += _write_script(job, script, run.script)
    yield from _inherit(run, run.inherited, prepare) if run.inherited else prepare
    if run.secrets:
        yield _step(_NO_SECRETS, f". {quote(run.secrets)}")
    yield from _own_lines(run, script, outer, container)


def _prepare(run: Run, feeder: Sequence[str]) -> Iterator[str]:
    job, directory = run.job, run.directory
    yield "exec </dev/null"
    if index_in(run.order.tag) is not None and not (job.working_directory or "").startswith("/"):
        yield f"(umask 077; mkdir -p -- {quote(directory)})"
    if share := inputs.sharing_command(run.jobdir, job):
        yield _step(f"the sweep's uploads cannot be copied to {directory}", share)
    yield _step(
        f"the working directory {directory} does not exist or cannot be entered",
        f"cd -P {quote(directory)}",
    )
    yield "unset OLDPWD"
    if job.patterns:
        yield from _find_facts(run)
    yield f'[ -z "${OUTPUT_UMASK}" ] || {{ besgate_umask=$(umask); umask "${OUTPUT_UMASK}"; }}'
    yield from _streams(run)
    yield f'[ -z "${OUTPUT_UMASK}" ] || umask "$besgate_umask"; unset {OUTPUT_UMASK}'
    if feeder:
        own = paths.feeder_directory(run.jobdir, run.attempt)
        obstacle = f"cannot make a pipe for the standard input in {run.jobdir}"
        yield _step(obstacle, shell.connect(feeder, own))


def _find_facts(run: Run) -> Iterator[str]:
    """What the patterns need, and only a command can tell."""
    yield f"besgate_id=$(readlink {run.own_file(f'claim.{run.attempt}')})"
    yield "besgate_id=${besgate_id#*:}"
    yield "besgate_node=$(uname -n); besgate_node=${besgate_node%%.*}"
    stand_in = _NO_JOBS_IDS[run.order.public_id % len(_NO_JOBS_IDS)]
    if not (group := paths.group_of(run.jobdir)):
        yield f"besgate_array={stand_in}"
        return
    # A member that is submitted again later is in another array, or in none.
    link = quote(f"{group}/array")
    if run.order.has_own_index:
        yield f'ln -s "${{besgate_id%%[!0-9]*}}" {link} 2>/dev/null'
    yield f"besgate_array=$(readlink {link}) || besgate_array={stand_in}"


def _write_script(job: Job, script: str, source: Path | None = None) -> Iterator[str]:
    if job.script:
        path = quote(script)
        text = f"command cat {quote(str(source))}" if source else f"printf %s {quote(job.script)}"
        write = f"(umask 077; {text} >|{path}) && chmod 700 {path}"
        yield _step(f"the script cannot be written to {script}", write)


def _inherit(run: Run, inherited: Inheritance, prepare: list[str]) -> Iterator[str]:
    """`prepare`, and then what the job takes from its submitter."""
    program, file = run.own_file("program.sh"), quote(run.setting.variables)
    sh = quote(posix_shell(run.setting.login))  # which knows functions such as `module`
    lines = [] if inherited.umask is None else [f"umask {inherited.umask:03o}"]
    if inherited.has_group and (group := run.setting.group):
        again = f"exec {sh} -c {quote(f'. {program}')}"
        change = shell.change_group(group, again)
        lines.append(_step(f"the job cannot change to the group {group}", change))
    lines += [*prepare, _step("the submitter's variables cannot be read", f"[ -r {file} ]")]
    lines.append(f". {file}")
    logs_in = inherited.profile == "after" and not run.job.clean_environment
    if not (logs_in or (run.job.setup and inherited.profile is None)):
        yield from lines
        return
    # Only a shell that starts with these variables knows the functions among them.
    start = f'exec /usr/bin/env "$@" {sh}'
    command = f"{start}{' -l' * logs_in} -c {quote(f'set -- again; . {program}')}"
    has_input = run.job.stdin or run.launch.feeder
    if logs_in and not has_input:
        command = logging_in(start, program, "again")
    yield 'if [ "$1" != again ]; then'
    yield from lines
    yield "besgate_note 'the shell ended before it reached the program; see the login profile'"
    yield "export besgate_id besgate_node besgate_array"
    yield command
    yield "fi"
    yield f"set -- {_FACTS}; unset besgate_id besgate_node besgate_array; {_TAKE_FACTS}"
    yield "set -- --" if has_input else "set -- --; exec </dev/null"


def _own_lines(
    run: Run, script: str, launcher: Sequence[str], container: Sequence[str]
) -> Iterator[str]:
    """The part that the job's own text can affect, and so must be inside any sandbox."""
    job, late = run.job, [f'"${holder}"' for holder in shell.holders(run.job)]
    early = []
    for name, value in job.environment.items():
        word = _expansion(run, value) if f"environment.{name}" in job.patterns else quote(value)
        if SHELL_OWNED.fullmatch(name):
            late.append(quote(f"{name}=") + word)
        else:
            early.append(f"{name}={word}")
    if early:
        yield _step("the shell refused an environment variable", f"export {' '.join(early)}")
    inherited = run.inherited.limits if run.inherited else {}
    soft_limits = [_BLOCK, *shell.set_limits(inherited)] if inherited else []
    if job.setup:  # which may change them. Otherwise they come late, as they can hinder the shell
        yield from soft_limits
        # A line may use the arguments for its own ends.
        yield 'besgate_setup() { eval "$besgate_line"; }' if run.inherited else ":"
    for number, line in enumerate(job.setup, start=1):
        command = (
            f"besgate_line={quote(line)}; besgate_setup" if run.inherited else f"eval {quote(line)}"
        )
        # Others can see a job's reason, and the rest of the line may hold a secret.
        name = f" ({found[0]})" if (found := re.match(r"[\w-]{1,40}(?!\S)", line)) else ""
        yield _step(f"setup line {number}{name} failed or exited", command)
    program, *arguments = _command(job, script)
    yield from _find_wrapper(launcher)
    if container:
        yield from _find_wrapper(container)
        yield f"besgate_program={quote(program)}"
    else:
        yield from _find_program(program, "script's interpreter" if job.script else "executable")
    if job.warning_time:
        yield f"echo $$ >|{run.own_file(f'pid.{run.attempt}')}"
    yield from () if job.setup else soft_limits
    yield from _limits(job.limits)
    # `env` finds the program itself, so no function, alias or builtin can stand in for it. It
    # would take a path with "=" for a variable, so `nice` comes between.
    words = ["/usr/bin/env", '"$@"' if run.inherited else "--", *late]
    wrappers = [*launcher, *container]
    if "=" in (first := wrappers[0] if wrappers else program) or first == "-":
        words += ["/usr/bin/nice", "-n", "0", "--"]
    words += [*map(quote, wrappers), '"$besgate_program"', *map(quote, arguments)]
    yield "besgate_note ''"
    yield " ".join(["exec", *words])


def _command(job: Job, script: str) -> list[str]:
    """We follow the #! line ourselves, as a home directory may be mounted `noexec`."""
    if job.script:
        return [*(interpreter(job.script) or ["bash"]), script, *job.arguments]
    assert job.executable, "admission refuses a job that no template has given a program"
    return [job.executable, *job.arguments]


def _expansion(run: Run, pattern: str, *, nested: bool = False) -> str:
    """One word of shell. A variable of the job's can be a pattern too, but cannot name another."""
    job = run.job
    known = {
        "id": str(run.order.public_id),
        "name": quote(job.name or "job"),
        "directory": quote(run.directory),
        "native_id": '"$besgate_id"',
        "native_number": '"${besgate_id%%.[!0-9]*}"',
        "node": '"$besgate_node"',
        "array_id": '"$besgate_array"',
    }

    def word(part: str | patterns.Placeholder) -> str:
        if isinstance(part, str):
            return quote(part)
        value, is_pattern = (
            job.environment.get(part.name),
            f"environment.{part.name}" in job.patterns,
        )
        if part.name in known:
            text = known[part.name]
        elif value is None or (is_pattern and nested):
            text = f'"${{{part.name}}}"'
        else:
            text = _expansion(run, value, nested=True) if is_pattern else quote(value)
        return f'"$(besgate_pad {text} {part.width})"' if part.width else text

    text, start = "", 0
    for part in patterns.parts(pattern):
        if part == patterns.IF_DIRECTORY:
            start = len(text)
        elif part == patterns.END_IF:
            path, rest = text[:start], text[start:]
            text = f'{path}"$([ ! -d {path} ] || printf %s {rest})"'
        else:
            text += word(part)
    return text or "''"


def _find_wrapper(words: Sequence[str]) -> Iterator[str]:
    if words:
        obstacle = f"the site's command {words[0]} is not installed on this node"
        yield _step(obstacle, f"command -v -- {quote(words[0])} >/dev/null", 127)


def _streams(run: Run) -> Iterator[str]:
    """Until here, what the login profile prints goes to the scheduler's own output file."""
    job, opened = run.job, run.own_file("streams")
    if job.stdin:
        yield from _link(run, "stdin")
        path = paths.stream_path(run.jobdir, job, "stdin")
        obstacle = f"the input file {_shown(run, 'stdin')} does not exist or cannot be read"
        yield _step(obstacle, f"exec <{quote(path)}")
    for stream in ("stdout", "stderr"):  # first, as either can stand for the other
        yield from _link(run, stream)
    is_one_file = paths.shares_one_file(run.jobdir, job)
    for descriptor, stream in ((1, "stdout"), (2, "stderr"))[: 2 - is_one_file]:
        path = quote(paths.stream_path(run.jobdir, job, stream))
        # A job that is run again adds to its output, and so do members that share a new file.
        is_kept = f'[ -e {opened} ] || [ "$besgate_new_{stream}" ]'
        empty = "" if job.append_output else f"{{ {is_kept} || true >|{path}; }} && "
        if job.script and getattr(job, stream) and stream not in job.patterns:
            yield f'mkdir -p -- "$(dirname -- {path})"'
        obstacle = f"the output file {_shown(run, stream)} cannot be written"
        yield _step(obstacle, f"{empty}exec {descriptor}>>{path}")
    if is_one_file:
        yield "exec 2>&1"
    yield f"printf %s {path} >|{opened}"


def _shown(run: Run, stream: str) -> str:
    if stream in run.job.patterns:
        return posixpath.join(run.directory, getattr(run.job, stream))
    return paths.stream_path(run.jobdir, run.job, stream)


def _link(run: Run, stream: str) -> Iterator[str]:
    """The service finds the file by this link, and a later attempt goes on in the same file."""
    if stream not in run.job.patterns:
        return
    link = quote(paths.stream_path(run.jobdir, run.job, stream))
    name = _expansion(run, pattern := getattr(run.job, stream))
    named = paths.names_in(pattern)
    if run.secrets and named & run.job.secret_environment.keys():
        name = f'"$(. {quote(run.secrets)}; printf %s {name})"'
    if (own := run.inherited) and named & {*own.defaults, *own.overrides}:
        name = f"$(. {quote(run.setting.variables)}; printf %s {name})"
    yield f"besgate_file={name}"
    yield 'case $besgate_file in /*) ;; *) besgate_file="$PWD/$besgate_file" ;; esac'
    if stream != "stdin":  # nobody could have made a directory with such a name beforehand
        yield 'mkdir -p -- "${besgate_file%/*}/"'
        if renaming := list(_make_unused(run, stream)):
            yield from (f"if [ ! -L {link} ]; then", *renaming, "fi")
    obstacle = f"cannot make a link to {_shown(run, stream)} in {run.jobdir}"
    yield _step(obstacle, f'[ -L {link} ] || ln -s -- "$besgate_file" {link}')


def _make_unused(run: Run, stream: str) -> Iterator[str]:
    """Shell lines that add `.2`, `.3` and so on to `$besgate_file`, if that must be a new file.

    A name with a job's id is meant to be new, but ids repeat: each service counts from 1, as its
    scheduler does. The lines then set `besgate_new_STREAM`.
    """
    job, pattern = run.job, getattr(run.job, stream)
    # The files of a script's own array are replaced, as they would be under its scheduler.
    names = paths.placeholders(job, pattern) - ({"array_id"} if run.order.has_own_index else set())
    if job.append_output or not names & paths.IDS:
        return
    path = pattern.partition("${if_directory}")[0]
    always = paths.placeholders(job, path + pattern.rpartition("${end_if}")[2]) & paths.IDS
    yield "if true; then" if always else f"if [ -d {_expansion(run, path)} ]; then"
    yield "besgate_copy=1 besgate_suffix="
    group = paths.group_of(run.jobdir)
    if group and not names & {*paths.NATIVE_IDS, *job.environment}:
        # Several of a sweep's members may write to this file, so the first chooses for the rest.
        yield f'besgate_link={quote(group)}/output.$(printf %s "$besgate_file" | cksum | tr " " .)'
        yield f"while [ -f {_FILE} ]; do {_NEXT}; done"
        yield 'ln -s -- "suffix$besgate_suffix" "$besgate_link" 2>/dev/null'
        yield 'besgate_suffix=$(readlink "$besgate_link"); besgate_suffix=${besgate_suffix#suffix}'
    else:
        yield f"until (set -C; true >{_FILE}) 2>/dev/null || [ ! -f {_FILE} ]; do {_NEXT}; done"
    yield f"besgate_file={_FILE} besgate_new_{stream}=1"
    yield "fi"


def _find_program(executable: str, role: str) -> Iterator[str]:
    name = quote(executable)
    yield f"besgate_program={name}"
    if "/" in executable:
        yield _step(f"the {role} {executable} does not exist", f"[ -e {name} ]", 127)
        runnable = f"[ -x {name} ] && [ ! -d {name} ]"
        yield _step(f"{executable} is not an executable file", runnable, 126)
    else:
        here = quote(f"./{executable}")
        yield _step(
            f"the {role} {executable} is neither in PATH nor in the working directory",
            f"command -v -- {name} >/dev/null || {{ besgate_program={here}; [ -f {here} ]; }}",
            127,
        )


def _limits(limits: Limits) -> Iterator[str]:
    if limits.file_size is not None or limits.core_dump is not None:
        yield _BLOCK
    for name, command in (
        ("core_dump", "ulimit -c $(({0} / besgate_block))"),
        ("data_segment", "ulimit -d $(({0} / 1024))"),
        ("locked_memory", "ulimit -l $(({0} / 1024))"),
        ("stack_size", "ulimit -s $(({0} / 1024))"),
        ("processes", "ulimit -u {0} 2>/dev/null || ulimit -p {0}"),  # bash's, then dash's
        # SIGXCPU, which names the cause, comes only at a soft limit below the hard one.
        ("cpu_time", f"ulimit -t $(({{0}} + {_CPU_WARNING_SECONDS})) && ulimit -S -t {{0}}"),
        # These can hinder the shell itself, so they come last.
        ("virtual_memory", "ulimit -v $(({0} / 1024))"),
        ("open_files", "ulimit -n {0}"),
        ("file_size", "ulimit -f $(({0} / besgate_block))"),
    ):
        if (value := getattr(limits, name)) is not None:
            yield _step(f"the limit {name} cannot be set to {value} here", command.format(value))
