"""Running on a node that gets only a copy of the job's directory.

The scheduler carries the files. The job script still takes the one claim, in the real directory,
through the backend's courier, so the engine treats such a job like any other.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from besgate.jobdir import job_script, shell
from besgate.jobdir.attempt_files import FORMAT
from besgate.jobdir.confinement import confined
from besgate.jobdir.orders import Order, Setting
from besgate.jobdir.shell import NOT_STARTED, quote
from besgate.model import Job, paths
from besgate.model.own_files import make_private

NODE_COPY = f"/{os.urandom(16).hex()}"
"""Stands for the copy, whose path only the node knows. It is random, so no job's text has it."""

_DIRECTORIES = ("work", "scratch")
_STREAMS = ("stdout", "stderr")
INPUTS = (*_DIRECTORIES, *_STREAMS, "program.sh", "streams.sh", shell.SECRETS)

_NOT_AGAIN = "the job lost its node, and was not started again as it is not rerunnable"

_PIECE_BYTES = 128 * 1024
"""A courier may be slow, and the end of the job waits for the piece that is on its way."""

# A job that is cancelled or evicted gets no files back, so its streams are sent as they grow.
_FOLLOW = f"""\
besgate_send() (
    [ -f "$2" ] && size=$(wc -c <"$2") || exit
    sent=$(cat sent.$1 2>/dev/null || echo $size)
    piece=$((size - sent > {_PIECE_BYTES} ? {_PIECE_BYTES} : size - sent))
    if [ $piece -gt 0 ]; then
        tail -c +$((sent + 1)) "$2" | head -c $piece | besgate_courier append stream.$1 || exit
    fi
    echo $((sent + piece)) >sent.$1
    [ $((sent + piece)) -eq $size ] || : >behind
)
besgate_catch_up() {{
    rm -f behind
    . ./streams.sh
    [ ! -e behind ]
}}
besgate_catch_up
(
    trap '' TERM USR1 USR2 HUP INT
    trap 'kill -s KILL $!; exit' ALRM
    pause=1
    while :; do
        sleep $pause &
        wait $!
        besgate_catch_up && pause=$((pause < 10 ? pause + 1 : 10)) || pause=0
    done
) </dev/null >/dev/null 2>&1 &
besgate_follower=$!"""


def script(job: Job, courier: str, orders: Mapping[int, Order], setting: Setting) -> str:
    """The job script of one job, or of an array's members."""
    rows = "".join(f"{n}) set -- {each.attempt} {each.reruns} ;;\n" for n, each in orders.items())
    program, sh = '"$besgate_home/program.sh"', Path(job_script.posix_shell(setting.login))
    logging_in = job_script.logging_in(f'{job_script.BECOME} "$besgate_shell"', program)
    command = f"{job_script.BECOME} /bin/sh {program}" if job.clean_environment else logging_in
    return f"""\
{job_script.opening(setting.login)}
case "{setting.array_index}" in
{rows}*) exit 1 ;;
esac
besgate_courier() (
{courier}
)
besgate_refuse() {{
    printf %s "$2" >start.$1
    echo "{FORMAT} {NOT_STARTED}" >exit.$1
    printf '%s\\n' start.$1 exit.$1 >outputs
    exit 1
}}

# Only the job that the claim names may run, however many copies the scheduler has.
besgate_claim={FORMAT}:{setting.native_id}
echo "$besgate_claim" | besgate_courier append "$besgate_claim" || exit 1 # so it can be read
besgate_courier link "$besgate_claim" claim.$1 2>/dev/null
[ "$(besgate_courier read claim.$1 | head -n 1)" = "$besgate_claim" ] || exit 1

# The scheduler may start the same job again.
{_restart(job)}
besgate_courier append start.$1 </dev/null || exit 1

# The account may be unknown here. Quoted text for a sandbox has this path in it.
export besgate_home="$PWD"
case $PWD in *\\'*) besgate_refuse $1 "the node's directory $PWD has a quote in its path" ;; esac
[ -d "$HOME" ] || HOME=$PWD
[ -x "$SHELL" ] || SHELL=/bin/sh
besgate_shell=$(command -v {quote(sh.name)} || echo /bin/sh)
ln -s "$besgate_claim" claim.$1
: >streams

{_FOLLOW}

{job_script.running(job, "$1", command, read="besgate_courier read")}
kill -s ALRM $besgate_follower
wait $besgate_follower 2>/dev/null
[ -z "$besgate_signal" ] || until besgate_catch_up; do :; done 2>/dev/null
[ -e exit.$1 ] || mv spare.$1 exit.$1
printf '%s\\n' {" ".join((*_DIRECTORIES, *_STREAMS))} exit.$1 >outputs
[ ! -s start.$1 ] || echo start.$1 >>outputs # or else the one at home keeps the time of the start
{job_script.closing()}
"""


def _restart(job: Job) -> str:
    if job.rerunnable:
        return f"""\
besgate_courier read sealed.$1
[ $? = 2 ] || exit 1
besgate_courier remove exit.$1 2>/dev/null
echo | besgate_courier append runs.$1 && besgate_courier read runs.$1 >runs || exit 1
[ $(wc -c <runs) -le $(($2 + 1)) ] ||
    besgate_refuse $1 {quote(job_script.NO_MORE_RERUNS)}"""
    return f"""\
if ! besgate_courier link "$besgate_claim" began.$1; then
    besgate_courier read exit.$1 || besgate_refuse $1 {quote(_NOT_AGAIN)}
    exit 1
fi >/dev/null 2>&1"""


def files(job: Job, program: str) -> dict[str, str]:
    """The inputs that are text, by name. `program` is a program script for `NODE_COPY`."""
    return {
        # A program script has paths only within single quotes.
        "program.sh": program.replace(NODE_COPY, "'\"$besgate_home\"'"),
        "streams.sh": "".join(f"besgate_send {n} {quote(name)}\n" for n, name in _streams(job)),
    }


def make_inputs(directory: Path) -> None:
    """Make the missing `INPUTS`, empty: the scheduler is given the same list for every job."""
    for name in INPUTS:
        if name in _DIRECTORIES:
            make_private(directory / name)
        else:
            (directory / name).touch(0o600)


def prepare(jobdir: Path, job: Job) -> None:
    """The streams are opened here, and the node only ever adds to them."""
    make_inputs(jobdir)
    if (marker := jobdir / "streams").exists():
        return
    for descriptor, name in _streams(job):
        path = confined(jobdir, name)
        with contextlib.suppress(OSError):  # the program script meets it too, and names it
            if not job.append_output:
                path.unlink(missing_ok=True)  # it may be a link to a whole sweep's upload
            path.touch()
            (jobdir / f"stream.{descriptor}").symlink_to(name)
    marker.touch()


def _streams(job: Job) -> Iterator[tuple[int, str]]:
    """Each descriptor that has a file of its own in the directory, with its path from there."""
    job = paths.with_plain_paths(NODE_COPY, job)
    for descriptor, stream in enumerate(
        _STREAMS[: 1 if paths.shares_one_file(NODE_COPY, job) else 2], 1
    ):
        if (path := paths.stream_path(NODE_COPY, job, stream)).startswith(f"{NODE_COPY}/"):
            yield descriptor, path.removeprefix(f"{NODE_COPY}/")
