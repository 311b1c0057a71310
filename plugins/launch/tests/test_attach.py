"""`besgate attach`, on a real pseudo-terminal and in pipes."""

import base64
import contextlib
import os
import pty
import random
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from besgate import Job
from besgate.model import (
    InvalidRequest,
    NotAuthorized,
    Role,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from support import eventually, not_unix, sh
from support.service import BESGATE
from support.soap import jsdl
from support.tap import Tap

ASKS = {"interactive": {"stdin": True}}
ECHO = 'echo ready; while read -r line; do echo "got $line."; done; echo bye >&2; exit 7'


class Terminal:
    """`besgate attach`, with a controlling terminal as a login gives it."""

    def __init__(self, service, *arguments):
        self.keys, screen = pty.openpty()
        self.shown = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *BESGATE, "attach", *map(str, arguments)],
            env=service.client_environment,
            **dict.fromkeys(("stdin", "stdout", "stderr"), screen),
        )
        os.close(screen)

    def type(self, text):
        os.write(self.keys, text.encode())

    def expect(self, text):
        with contextlib.suppress(OSError):  # once the command has ended
            while text not in self.shown and select.select([self.keys], [], [], 60)[0]:
                self.shown += os.read(self.keys, 4096).decode()
        assert text in self.shown

    def hang_up(self):
        os.close(self.keys)
        self.keys = None

    def close(self):
        self.process.kill()
        self.process.wait()
        if self.keys:
            self.hang_up()


class LosesReceipts(Tap):
    """Hangs up in place of every other reply that says that a piece was taken."""

    receipts = 0

    def _copy(self, source, sink):
        with source, contextlib.suppress(OSError):
            while piece := source.recv(65536):
                self.receipts += (is_receipt := b'"taken":true' in piece)
                if is_receipt and self.receipts % 2:
                    break
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Terminal(*arguments)))


def post(client, job_id, serial=1, data=b"", **fields):
    piece = {"sender": "me", "serial": serial, "data": base64.b64encode(data).decode(), **fields}
    return client.request("POST", f"/jobs/{job_id}/input", piece)["taken"]


def send(*arguments, **fields):
    eventually(lambda: post(*arguments, **fields))


def processes_of(job):
    home = str(Path(job.directory).parent) + "/"
    everyone = psutil.process_iter(["cwd", "cmdline"])
    return [p.info for p in everyone if f"{p.info['cwd']}/".startswith(home)]


def test_a_session_at_a_terminal(any_service, terminal):
    job = any_service.client.submit(sh(ECHO, extensions=ASKS, hold=True))
    first = terminal(any_service, job.id)
    first.expect(f"waiting for job {job.id} to start (Held")
    first.type("early $HOME\n")
    any_service.client.release(job.id)
    first.expect("got early $HOME.")
    first.type("\x03")
    first.expect(f"detached; job {job.id} goes on")
    assert first.process.wait(30) == 130

    second = terminal(any_service, job.id)
    second.expect("got early $HOME.")
    second.type("late\n\x04")
    second.expect("bye")
    assert second.process.wait(30) == 7
    assert any_service.client.output(job.id) == b"ready\ngot early $HOME.\ngot late.\n"
    eventually(lambda: not processes_of(job))


def test_only_ctrl_d_ends_the_input_of_a_terminal(service, terminal):
    job = service.client.submit(sh(ECHO, extensions=ASKS))
    sent = service.cli("attach", "--keep-open", job.id, input="one\n")
    assert sent.returncode == 0
    eventually(lambda: b"got one." in service.client.output(job.id))
    lost = terminal(service, "--no-replay", job.id)
    lost.expect("Ctrl-D ends the input")
    lost.type("two\n")
    lost.expect("got two.")
    assert "got one." not in lost.shown
    lost.hang_up()
    lost.process.wait(30)
    send(service.client, job.id, 1, b"three\n", last=True)
    assert service.client.wait(job.id, 30).exit_code == 7
    assert service.client.output(job.id).endswith(b"got two.\ngot three.\n")


def test_binary_input_from_any_system_arrives_once_though_replies_are_lost(service):
    sent = random.Random(0).randbytes(2 * 2**20)
    job = service.client.submit(sh("cat", extensions=ASKS))
    command = [sys.executable, "-P", not_unix.__file__, "-m", "besgate", "attach", str(job.id)]
    with contextlib.closing(LosesReceipts(service.port)) as tap:
        environment = service.client_environment | {"BESGATE_URL": tap.url}
        back = subprocess.check_output(command, env=environment, input=sent, timeout=120)
    assert (back == sent, tap.receipts >= 8) == (True, True)


def test_a_repeated_piece_counts_once(service, output):
    client = service.client
    job = client.submit(sh("cat", extensions=ASKS))
    send(client, job.id, 1, b"a")
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda _: post(client, job.id, 2, b"b"), range(4)))
    assert post(client, job.id, 1, b"c", sender="you")
    eventually(lambda: client.output(job.id) == b"abc")
    assert post(client, job.id, 1, b"a")
    with pytest.raises(InvalidRequest, match="has not had this sender's piece 3"):
        post(client, job.id, 4, b"e")
    assert post(client, job.id, 3, b"d", last=True)
    assert output(job.id) == "abcd"
    assert post(client, job.id, 3, b"d", last=True)
    assert not any(file.stat().st_size for file in Path(job.directory).parent.glob("input.1/*"))


def test_a_sender_waits_for_a_program_that_is_behind_and_nothing_outlives_that(service, gate):
    job = service.client.submit(gate.job(extensions=ASKS))
    send(service.client, job.id, 1, bytes(4 * 2**20))
    taken = [post(service.client, job.id, serial, bytes(4 * 2**20)) for serial in (2, 3)]
    assert taken == [True, False]
    assert len(processes_of(job)) > 1
    gate.open()
    assert service.client.wait(job.id, 30).exit_code == 0
    eventually(lambda: not processes_of(job))


def test_endless_input_to_a_program_that_stops_reading(service):
    job = service.client.submit(sh("head -n 1; exit 3", extensions=ASKS))
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as yes:
        done = service.cli("attach", job.id, stdin=yes.stdout)
    assert (done.returncode, done.stdout) == (3, "y\n")


def test_dev_stdin_can_be_opened_after_the_input_has_ended(service, output, gate):
    job = service.client.submit(gate.job("cat /dev/stdin", extensions=ASKS))
    send(service.client, job.id, 1, b"all", last=True)
    with pytest.raises(WrongState, match="is closed"):
        post(service.client, job.id, 2, b"more")
    piece = Path(job.directory).with_name("input.1") / "1.last.me.1"
    eventually(lambda: not piece.stat().st_size)
    gate.open()
    assert output(job.id) == "all"


def test_a_signal_to_the_whole_job_does_not_end_the_input(service, output):
    job = service.client.submit(sh("trap '' USR1; kill -USR1 0; cat", extensions=ASKS))
    send(service.client, job.id, 1, b"still here", last=True)
    assert output(job.id) == "still here"


def test_a_requeued_job_gets_a_new_input(service, terminal, output):
    job = service.client.submit(sh("cat", extensions=ASKS))
    attached = terminal(service, job.id)
    attached.type("old\n")
    eventually(lambda: service.client.output(job.id) == b"old\n")
    service.client.requeue(job.id)
    attached.expect("was requeued, and its new run has none of your input")
    assert attached.process.wait(30) == 125
    send(service.client, job.id, 1, b"new\n", last=True)
    assert output(job.id) == "old\nnew\n"


def test_asking_by_every_way(service, soap, output, own_schema):
    element = "<Interactive xmlns='urn:besgate:launch:1'/>"
    body = {"executable": "cat", "extensions": ASKS}
    ids = [
        soap.create(jsdl(resources=element, executable="cat")).job_id,
        service.http("POST", "/api/v1/jobs", json=body).json()["id"],
        int(service.cli("submit", "-x", "interactive.stdin=true", "--", "cat").stdout),
    ]
    for job_id in ids:
        send(service.client, job_id, 1, b"hello", last=True)
    assert [output(job_id) for job_id in ids] == ["hello"] * 3
    (written,) = soap.documents(ids[-1]).root.iter("{*}Interactive")
    own_schema.assertValid(written)
    assert written.text == "true"
    refused = soap.create(jsdl(resources=element.replace("/>", ">yes</Interactive>")))
    assert "must be true, false or empty" in refused.message


@pytest.mark.parametrize(
    ("program", "user"), [("apptainer", "boxed"), ("mpiexec", "parallel"), ("bwrap", "guest-2")]
)
def test_through_the_sites_commands(request, service, output, installed, program, user):
    installed(program)
    extensions = dict(ASKS)
    if program == "apptainer":
        extensions["container"] = {"image": request.getfixturevalue("image")}
    if program == "mpiexec":
        extensions["spmd"] = {"variation": "MPI", "processes": 1}
    client = service.client_for(service.add_user(user))
    job = client.submit(sh('while read -r line; do echo "<$line>"; done', extensions=extensions))
    send(client, job.id, 1, b"a\nb\n", last=True)
    assert output(job.id, client) == "<a>\n<b>\n"


def test_only_the_owner_may_attach(service):
    ann = service.client_for(service.add_user("ann"))
    job = ann.submit(sh("cat", extensions=ASKS, hold=True))
    for token, error, words in [
        (service.add_user("bob"), UnknownJob, "no job"),
        (service.add_user("olga", Role.OBSERVER), NotAuthorized, "observer"),
        (ann.create_token(read_only=True).secret, NotAuthorized, "read-only"),
        (ann.create_token(templates=("a",)).secret, UnknownJob, "no job"),
        (service.token, NotAuthorized, "only a job's owner"),
    ]:
        with pytest.raises(error, match=words):
            post(service.client_for(token), job.id)
    assert post(ann, job.id) is False


def test_jobs_that_cannot_be_attached_to(service):
    client = service.client
    ended = service.run(sh("exit 3", extensions=ASKS))
    for job, words in [
        (client.submit(sh("cat", hold=True)), "did not ask to be interactive"),
        (client.submit(sh("cat", extensions=ASKS, hold=True, sweep={"i": "1..2"})), "is a sweep"),
        (ended, "has ended"),
    ]:
        with pytest.raises(WrongState, match=words):
            client.request("GET", f"/jobs/{job.id}/input")
    done = service.cli("attach", ended.id, input="")
    assert (done.returncode, f"job {ended.id} has ended" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    ("fields", "name"),
    [({"sender": "../a"}, "sender"), ({"serial": 0}, "serial"), ({"data": "é"}, "data")],
)
def test_bad_pieces(service, fields, name):
    job = service.client.submit(sh("cat", extensions=ASKS, hold=True))
    piece = {"sender": "me", "serial": 1} | fields
    with pytest.raises(InvalidRequest) as refusal:
        service.client.request("POST", f"/jobs/{job.id}/input", piece)
    assert refusal.value.names == (name,)


@pytest.mark.parametrize(("name", "value"), [("stdin", "file"), ("rerunnable", True)])
def test_what_an_interactive_job_cannot_have(service, name, value):
    with pytest.raises(UnsupportedFeature) as refusal:
        service.client.submit(Job("cat", extensions=ASKS, **{name: value}))
    assert refusal.value.names == (name,)
