"""Text for a POSIX shell: quoting, the submitter's surroundings, and a plugin's standard input.

The variables may be secret, so they have a file of their own, which goes when the job ends. They
are set after besgate's own commands have run, so that none of them can steer those.
"""

import grp
import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence

from besgate.backend import Inheritance, Rejected
from besgate.model import Job
from besgate.model.surroundings import UNLIMITED

SHELL_OWNED = re.compile(
    r"_|(?:BASH|ZSH|EPOCH|KSH|besgate_).*|.*[.-].*|[EP]?[UGP]ID|GROUPS|S?RANDOM|SECONDS|LINENO|IFS"
    r"|OPTIND|SHELLOPTS|SHLVL|FUNCNAME|HISTCMD|DIRSTACK|PIPESTATUS|USERNAME|status|path|argv"
)
"""A shell refuses these names, or gives them its own meaning, so `env` sets them at the last
moment."""

NOT_STARTED = 125
"""The status of a job whose program was never tried. A shell's own 126 and 127 are kept."""
FILE = "environment"
SECRETS = "secrets"

# The flag of `ulimit` for each limit, and the bytes in its unit. `nproc` is -p in dash.
_ULIMIT = {
    "as": ("v", "1024"),
    "data": ("d", "1024"),
    "memlock": ("l", "1024"),
    "rss": ("m", "1024"),
    "core": ("c", "besgate_block"),
    "fsize": ("f", "besgate_block"),
    "stack": ("s", "1024"),
    "cpu": ("t", "1"),
    "nofile": ("n", "1"),
    "nproc": ("$besgate_processes", "1"),
}

_HEAD = """\
besgate_given="
$(/usr/bin/env)"
besgate_lacks() { case $besgate_given in *"
$1="*) false ;; esac; }
besgate_unset= besgate_late=
"""

# `env -S` reads values from the environment, where other users cannot see them as they can its
# arguments. An `env` from before 2018 does not have it.
_TAIL = """\
if [ "$besgate_has_s" ]; then
    set -- -S "$besgate_unset -- $besgate_late"
else
    eval "set -- $besgate_unset -- $besgate_late"
fi
"""
# It has the job's stdout and stderr open, so each `sleep` that ends closes them. That makes NFS
# pass on what the program has written, which it would otherwise keep on the node for 30 s.
_FEEDER_MONITOR = """\
program=$1 pipe=$2 directory=$3
shift 3
(cd "$directory" && exec "$@") >"$pipe" &
feeder=$!
while kill -0 "$program" 2>/dev/null; do
    sleep 0.2 2>/dev/null || sleep 1
    [ -z "$feeder" ] || kill -0 "$feeder" 2>/dev/null || feeder=
    # A program that opens /dev/stdin waits for a writer, however much is in the pipe.
    [ -n "$feeder" ] || true <>"$pipe"
done
[ -z "$feeder" ] || kill -s KILL "$feeder" 2>/dev/null
rm -f "$pipe"
"""


def quote(text: str) -> str:
    """Always quoted, unlike `shlex.quote`: zsh would expand a bare `=word`."""
    return "'" + text.replace("'", "'\\''") + "'"


def variables_file(inheritance: Inheritance, login_path: str) -> str:
    """To be read by `.`. It leaves in `"$@"` the arguments by which `env` sets those variables
    that a shell cannot."""
    lines = [_HEAD, "/usr/bin/env -S true 2>/dev/null && besgate_has_s=1 || besgate_has_s=\n"]
    for number, (name, value) in enumerate(
        {**inheritance.defaults, **inheritance.overrides}.items()
    ):
        is_plain = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not SHELL_OWNED.fullmatch(name)
        if value is None:
            line = f"unset {name}" if is_plain else f'besgate_unset="$besgate_unset -u {name}"'
        elif name == "PATH" and inheritance.profile != "before":
            line = _path(value, login_path)
        elif name == "PWD":  # the submitter's name for the directory, if the job is in that
            line = f"[ ! {quote(value)} -ef . ] || export PWD={quote(value)}"
        elif is_plain:
            line = f"export {name}={quote(value)}"
        else:
            holder = f"besgate_{number}"
            line = (
                f"{{ export {holder}={quote(f'{name}={value}')}; "
                f'besgate_unset="$besgate_unset -u {holder}"; '
                f"besgate_late=$besgate_late' \"${{{holder}}}\"'; }}"
            )
        is_default = name not in inheritance.overrides
        lines.append(f"besgate_lacks {quote(name)} && {line}\n" if is_default else f"{line}\n")
    return "".join((*lines, _TAIL))


def secrets_file(job: Job) -> str:
    """To be read by `.`. A variable that a shell cannot set is left in a `holders` one."""
    lines = [
        f'[ -n "${{{name}+set}}" ] || export {name}={quote(value)}\n'
        for name, value in job.default_environment.items()
        if not SHELL_OWNED.fullmatch(name)
    ]
    lines += (
        f"export {name}={quote(value)}\n"
        for name, value in job.secret_environment.items()
        if not SHELL_OWNED.fullmatch(name)
    )
    return "".join((*lines, *(f"{name}={quote(pair)}\n" for name, pair in holders(job).items())))


def holders(job: Job) -> dict[str, str]:
    """The job's secret variables that only `env` can set, as NAME=VALUE, by shell variable."""
    variables = {**job.default_environment, **job.secret_environment}.items()
    pairs = (f"{name}={value}" for name, value in variables if SHELL_OWNED.fullmatch(name))
    return {f"besgate_secret_{number}": pair for number, pair in enumerate(pairs)}


def _path(value: str, login_path: str) -> str:
    """What a site's prologue has put before or after the job script's PATH stays there."""
    ours = quote(login_path)
    around = f'"${{PATH%%{ours}*}}"{quote(value)}"${{PATH#*{ours}}}"'
    return f"case $PATH in *{ours}*) PATH={around} ;; *) PATH={quote(value)} ;; esac"


def set_limits(limits: Mapping[str, int]) -> Iterator[str]:
    """They need `$besgate_block`."""
    if "nproc" in limits:
        yield "ulimit -u >/dev/null 2>&1 && besgate_processes=u || besgate_processes=p"
    for name, value in limits.items():
        flag, unit = _ULIMIT[name]
        amount = "unlimited" if value == UNLIMITED else f"$(({value} / {unit}))"
        yield f'ulimit -S -{flag} {amount} 2>/dev/null || ulimit -S -{flag} "$(ulimit -H -{flag})"'


def other_group(name: str | None) -> str | None:
    """The group, unless this process has it already. It must be one of the account's own."""
    if name is None or name == str(os.getgid()):
        return None
    try:
        number, account = grp.getgrnam(name).gr_gid, pwd.getpwuid(os.getuid())
    except KeyError:
        raise Rejected(f"the job's group, {name}, is not known here") from None
    if number != os.getgid() and number not in os.getgrouplist(account.pw_name, account.pw_gid):
        raise Rejected(f"{account.pw_name} is not in the job's group, {name}")
    return None if number == os.getgid() else name


def change_group(group: str, again: str) -> str:
    """For a scheduler that has not given the job that group. `again` is a command that starts the
    program script anew. A setuid program loses TMPDIR, which is the scheduler's to set."""
    restore = '[ -z "$besgate_tmp" ] || export TMPDIR="$besgate_tmp"; unset besgate_tmp; '
    command = f"sg {quote(group)} -c {quote(restore + again)}"
    return (
        f'[ "$(id -gn)" = {quote(group)} ] || {{ export besgate_tmp="$TMPDIR"; exec {command}; }}'
    )


def connect(feeder: Sequence[str], directory: str) -> str:
    """One command. Both ends of the FIFO are on this node, so it works on any file system.

    The monitor is no child of the program, which might wait for all of those. It ignores the
    signals that the whole job gets, or the program would take one for the end of its input.
    """
    pipe = quote(f"{directory}.pipe")
    monitor = [
        "/bin/sh -c",
        quote(_FEEDER_MONITOR),
        "sh $$",
        pipe,
        *map(quote, (directory, *feeder)),
    ]
    return (
        f"mkdir -p -m 700 {quote(directory)} && rm -f {pipe} && mkfifo -m 600 {pipe} &&\n"
        f"(trap '' TERM USR1 USR2 HUP INT; {' '.join(monitor)} </dev/null &) && exec <{pipe}"
    )
