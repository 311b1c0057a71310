"""The script that a scheduler runs. It is the same for every scheduler, and needs no Python.

It has none of the user's text: no argument can be taken for a directive, or be refused for its line
ends. It takes the claim, has a shell read the program script, and records the exit status.
`attempt_files` describes the files that it writes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from besgate.backend import Handle, tag_of
from besgate.backend.attempts import index_in
from besgate.jobdir import shell
from besgate.jobdir.attempt_files import ANONYMOUS, FORMAT
from besgate.jobdir.orders import Order, Setting
from besgate.jobdir.shell import NOT_STARTED, quote
from besgate.model import Job
from besgate.process.login import Login

ARRAY_SCRIPT = "array.sh"
NO_MORE_RERUNS = "the job has been restarted as often as the site allows"
_NOT_AGAIN = "besgate: the scheduler started this job again unasked, and it is not rerunnable"
BECOME = "exec $besgate_unignored"
"""How a command for `running` begins. It runs in the background, where a shell ignores SIGINT and
SIGQUIT. bash can undo that itself, but dash cannot."""
_IS_FINAL = "besgate: this job has ended and its result is stored, so it is not run again"
_SIGNALS = " ".join(
    (
        "TERM USR1 USR2 HUP INT QUIT ALRM XCPU XFSZ ABRT PIPE VTALRM PROF PWR RTMIN RTMAX",
        *(f"RTMIN+{number}" for number in range(1, 16)),
    )
)
"""Those that end a process unless it catches them."""

_ROOM = r"\n" * len(f"{FORMAT} 255 TERM\n")
_POSIX_SHELLS = {"sh", "ash", "dash", "bash", "ksh", "mksh", "zsh"}


def posix_shell(login: Login) -> str:
    """The login shell, unless it is one like csh or fish that cannot read our script."""
    if Path(login.shell).name in _POSIX_SHELLS:
        return login.shell
    return "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"


def logging_in(shell: str, script: str, *arguments: str) -> str:
    """A command that has a login shell read a script. All three are shell text.

    A profile may end by becoming another shell, such as tcsh. That one gets no `-c`, but reads its
    input, where it finds a line that every shell understands.
    """
    words = " ".join(arguments)
    return f"""\
export besgate_script={script}
{shell} -l -c 'set -- {words}; . "$besgate_script"' <<'END'
exec /bin/sh "$besgate_script" {words}
END"""


def own_id(variable: str) -> str:
    """Shell text for the id under which a job takes its claim. No two copies may have the same."""
    if variable:
        return f"${{{variable}:?}}"
    return f"{ANONYMOUS}$$.$(od -An -N8 -tx1 /dev/urandom | tr -dc 0-9a-f)"


def _restart(attempt: str, reruns: str | None) -> str:
    forget = f"""\
besgate_run=run.{attempt}.$(($(ls run.{attempt}.*.start 2>/dev/null | wc -l)))
for besgate_name in start.{attempt} requeued.{attempt} exit.{attempt} stdout stderr; do
    touch -r $besgate_name $besgate_run.${{besgate_name%.*}}
done 2>/dev/null
rm -f exit.{attempt} spare.{attempt}"""
    unasked = f"""\
if [ -e start.{attempt} ]; then
{forget}
else rm -f exit.{attempt} spare.{attempt}; fi
echo >>runs.{attempt}
if [ $(wc -c <runs.{attempt}) -gt $(({reruns} + 1)) ]; then
    printf %s {quote(NO_MORE_RERUNS)} >start.{attempt}
    echo "{FORMAT} {NOT_STARTED}" >.exit.{attempt} && mv -f .exit.{attempt} exit.{attempt}
    exit 1
fi"""
    if reruns is None:
        refuse = f"echo {quote(_NOT_AGAIN)} >&2; true >refused.{attempt}; exit 1"
        unasked = f"[ ! -e start.{attempt} ] || {{ {refuse}; }}"
    return f"""\
if [ -e requeued.{attempt} ]; then
{forget} && rm requeued.{attempt} || exit 1
else
{unasked}
fi"""


def _entering_array(
    orders: Mapping[int, Order], programs: Sequence[str], file: Path, index: str
) -> str:
    """Each member finds its row, so that nothing need be written for it before it starts."""
    rows, start = "", 1
    for (n, order), text in zip(orders.items(), programs, strict=True):
        name, size = order.jobdir.rpartition("/")[2], len(text.encode(errors="surrogateescape"))
        rows += f"{n}) set -- {name} {order.attempt} {order.reruns} {start} {size} ;;\n"
        start += size
    # Only a sweep's may make its directory, as those are only ever removed together.
    make = 'mkdir -m 700 "$1" 2>/dev/null\n' if orders[min(orders)].in_sweep else ""
    return f"""\
case "{index}" in
{rows}*) exit 1 ;;
esac
cd -- {quote(str(file.parents[1]))} || exit 1
{make}cd "./$1" || exit 1"""


def tags_in(script: Path) -> Iterator[tuple[str, int, str]]:
    """From a job script on disk: each directory's name, with its attempt and its tag."""
    text = script.read_text(errors="replace")
    if script.name == ARRAY_SCRIPT:
        for index, name, attempt in re.findall(r"(?m)^(\d+)\) set -- (\d+) (\d+) \d+ \d+ ", text):
            yield name, int(attempt), tag_of(script.parent.name, index)
    elif own := re.search(r'echo "(\w+)" >tag\.(\d+)', text):
        yield script.parent.name, int(own[2]), own[1]


def script_of(handle: Handle, attempt: int) -> Path:
    name = f"job.{attempt}.sh" if handle.index is None else ARRAY_SCRIPT
    return handle.submitted.directory / name


def script(
    job: Job, orders: Mapping[int, Order], programs: Sequence[str], file: Path, setting: Setting
) -> str:
    """The job script of one job, or of all an array's members, of which `job` is any. `file` has
    their `programs` in turn."""
    lines, inheritance, first = setting.lines, setting.inheritance, orders[min(orders)]
    if index_in(first.tag) is None:
        enter, program = f"cd -- {quote(str(file.parent))} || exit 1", quote(str(file))
        tag, attempt, reruns, unpack = first.tag, str(first.attempt), str(first.reruns), ""
        is_last_run = inheritance and not (job.rerunnable or first.in_sweep)
        tidy = f"rm -f {shell.FILE}\n" if is_last_run else ""
    else:
        enter = _entering_array(orders, programs, file, setting.array_index)
        program = f'{quote(str(file.parents[1]))}"/$1/program.sh"'
        tag, attempt, reruns, tidy = tag_of(file.parent.name, setting.array_index), "$2", "$3", ""
        unpack = f"tail -c +$4 {quote(str(file))} | head -c $5 >program.sh\n"
        unpack += "[ $(wc -c <program.sh) -eq $5 ] || exit 1\n"
    command = f"{BECOME} /bin/sh {program}"
    if not job.clean_environment and (not inheritance or inheritance.profile == "before"):
        command = logging_in(f"{BECOME} {quote(posix_shell(setting.login))}", program)
    if lines.shares_streams:
        command = f"exec >>profile.out 2>&1\n{command}"
    # The scheduler may give the script the submitter's umask, for the sake of the output files.
    umask = "umask 077\n" if inheritance and inheritance.umask is not None else ""
    return f"""\
{opening(setting.login, lines.first)}
{umask}{enter}

# Only the job that the claim names may run, however many copies the scheduler has.
besgate_claim={FORMAT}:{setting.native_id}
ln -s "$besgate_claim" claim.{attempt} 2>/dev/null
[ "$(readlink claim.{attempt})" = "$besgate_claim" ] || exit 1
[ -s tag.{attempt} ] || echo "{tag}" >tag.{attempt} || exit 1

# The scheduler may start the same job again, even beside a run that it has forgotten.
if read -r besgate_pid <script.{attempt} && [ "$besgate_pid" != $$ ] &&
    [ "$besgate_pid" != $PPID ]; then
    trap 'kill $besgate_pid; exit 1' TERM
    while [ "/proc/$besgate_pid/cwd" -ef . ]; do sleep 1; done
    trap - TERM
fi 2>/dev/null
# The lock shows that the script lives. It is not waited for, as a file system may have none.
{{ command exec 7>script.{attempt} && echo $$ >&7 && {{ flock -n 7 & }}; }} 2>/dev/null
[ ! -e sealed.{attempt} ] || {{ echo {quote(_IS_FINAL)} >&2; exit 1; }}
{_restart(attempt, reruns if job.rerunnable else None)}

{unpack}{lines.start}
{running(job, attempt, command, read="cat", requeued=lines.requeued)}
[ ! -e requeued.{attempt} ] || exit $besgate_status
{tidy}{closing(lines.passed_statuses)}
"""


def opening(login: Login, first: str = "") -> str:
    defaults = "".join(
        f'[ -n "${name}" ] || {name}={quote(value)}\n' for name, value in login.environment.items()
    )
    return f"#!/bin/sh\n{first}\n{defaults}export {' '.join(login.environment)}"


def closing(passed_statuses: str = "0") -> str:
    """A signal from outside that has ended the program ends the script too."""
    return f"""\
case $besgate_status in {passed_statuses}) ;; *) exit 1 ;; esac
for besgate_name in $besgate_passed $besgate_caught; do
    if [ $besgate_status -gt 128 ] && [ $besgate_name = "$(kill -l $besgate_status)" ]; then
        ulimit -c 0; trap - $besgate_name; kill -s $besgate_name $$
    fi
done 2>/dev/null
exit $besgate_status"""


def running(job: Job, attempt: str, command: str, *, read: str, requeued: str = "") -> str:
    """From the start note to the exit record. `read` prints a file that the service has written."""
    timer = _warning(job, attempt, read)
    stop_timer = "kill $besgate_timer 2>/dev/null\n" if timer else ""
    define = note_now = note_at_end = ""
    if requeued:
        define = f"besgate_requeued() (\ntrap '' $besgate_signals 2>/dev/null\n{requeued}\n)\n"
        note = f"2>/dev/null && true >requeued.{attempt}"
        note_now = f'        [ -z "$besgate_signal" ] || {{ besgate_requeued {note}; }}\n'
        note_at_end = f"\nbesgate_requeued $besgate_status {note}"
    return f"""\
# NFS may take a write that it then drops, so the size is looked at.
printf '{_ROOM}' >spare.{attempt} && [ -s spare.{attempt} ] &&
    printf %s 'the shell ended before it reached the program; see the login profile' \\
        >start.{attempt} || {{ rm -f start.{attempt}; exit 1; }}

# Outlive signals, so as to record what the program made of them.
besgate_signal= besgate_caught= besgate_passed=
besgate_signals='{_SIGNALS}'
for besgate_name in $besgate_signals; do
    trap "besgate_caught=\\"\\$besgate_caught $besgate_name\\"" $besgate_name
done 2>/dev/null
# Stopped by itself, the script would never end. Signal 0 is nothing to pass on.
trap 'besgate_caught="$besgate_caught 0"' TSTP TTIN TTOU
trap 'besgate_caught="$besgate_caught TERM" besgate_signal=TERM' TERM
{define}{timer}
besgate_unignored='/usr/bin/env --default-signal=INT,QUIT'
[ -z "$BASH_VERSION" ] && $besgate_unignored --version >/dev/null 2>&1 || besgate_unignored=
# A signal that has not ended this process was for the script alone, and is passed on.
besgate_watch() {{
    (trap - INT QUIT; ulimit -c 0; {BECOME} sleep 2147483647) </dev/null >/dev/null 2>&1 7>&- &
    besgate_witness=$!
}}
(
trap - INT QUIT
{command}
) </dev/null 7>&- 8>&- &
besgate_pid=$!
besgate_watch
while :; do
    while [ "$besgate_caught" ]; do
        besgate_first=$besgate_caught besgate_names=
{note_now}        until [ "$besgate_names" = "$besgate_caught" ]; do # for those that come together
            besgate_names=$besgate_caught
            sleep 0.1 2>/dev/null || sleep 1
        done
        besgate_caught= besgate_passed=$besgate_passed$besgate_names
        kill -s KILL $besgate_witness 2>/dev/null
        wait $besgate_witness
        besgate_name=$(kill -l $?) # from this one on, they are taken to be for the whole job
        case "$besgate_names " in *" $besgate_name "*) besgate_names=$besgate_first ;; esac
        case "$besgate_names " in *" $besgate_name "*) besgate_names= ;; esac
        besgate_watch
        for besgate_name in $besgate_names; do kill -s $besgate_name $besgate_pid; done
{note_now}    done
    wait $besgate_pid
    besgate_status=$?
    [ "$besgate_caught" ] || break
    kill -0 $besgate_pid && continue
    # The status was either the program's or the signal's, and a shell may tell it only once.
    wait $besgate_pid
    besgate_again=$?
    [ $besgate_again = 127 ] || besgate_status=$besgate_again
    break
done 2>/dev/null
# A signal for the whole job can end the program before it reaches the script.
{{ [ $besgate_status -le 128 ] || [ "$besgate_passed" ] || sleep 0.2; }} 2>/dev/null
trap '' $besgate_signals 2>/dev/null
{{ kill -s KILL $besgate_witness; wait $besgate_witness; }} 2>/dev/null
{stop_timer}besgate_record="{FORMAT} $besgate_status $besgate_signal"
{{ echo "$besgate_record" >.exit.{attempt} && [ -s .exit.{attempt} ] &&
    mv -f .exit.{attempt} exit.{attempt}; }} 2>/dev/null ||
    echo "$besgate_record" 1<>spare.{attempt}{note_at_end}"""


def _warning(job: Job, attempt: str, read: str) -> str:
    """From a timer of our own: schedulers differ in whom they signal, and some cannot at all."""
    if not job.warning_time:
        return ""
    return f"""\
rm -f pid.{attempt}
(
    trap '' $besgate_signals 2>/dev/null
    trap 'kill $!; exit' TERM
    spent=0 before=$(date +%s)
    while
        limit=$({read} wall_time.{attempt} || echo {job.resources.wall_time})
        left=$((limit - {job.warning_time} - spent))
        [ $left -gt 0 ] || [ ! -s pid.{attempt} ]
    do
        sleep $((left > 10 ? 10 : left > 0 ? left : 1)) &
        wait $!
        now=$(date +%s) # a step that is far off is a jump of the clock, or a suspension
        spent=$((spent + (now < before || now > before + 60 ? 10 : now - before))) before=$now
    done
    kill -s {job.warning_signal or "USR1"} "$(cat pid.{attempt})"
    while :; do sleep 3600 & wait $!; done # so that its pid is still its own when it is ended
) </dev/null >/dev/null 2>&1 7>&- &
besgate_timer=$!
"""
