"""Guests, under the README's bubblewrap command."""

from pathlib import Path

import pytest

from besgate import FileSystem, Job, Staging
from besgate.hookspecs import Submitter
from besgate.model import FileError, NotAuthorized, Substitution, UnsupportedFeature
from besgate_launch.sandboxes import Sandbox
from support import eventually, sh
from support.service import run_cli
from support.soap import Soap, shell_jsdl


@pytest.fixture(scope="module")
def token(service, installed):
    installed("bwrap")
    return service.add_user("guest-1")


@pytest.fixture(scope="module")
def guest(service, token):
    return service.client_for(token)


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "secret").write_text("visible\n")
    return path


def test_only_a_guest_is_confined_by_every_way(service, token, guest, output, secret):
    script = f"cat {secret} || echo hidden"
    body = {"executable": "sh", "arguments": ["-c", script]}
    environment = service.client_environment | {"BESGATE_TOKEN": token}
    ids = [
        Soap(service, "guest-1", token).create(shell_jsdl(script)).job_id,
        service.http("POST", "/api/v1/jobs", token, json=body).json()["id"],
        guest.submit(Job(**body)).id,
        int(run_cli("submit", "--", "sh", "-c", script, environment=environment).stdout),
    ]
    assert [output(job_id, guest) for job_id in ids] == ["hidden\n"] * 4
    assert guest.description(ids[1]).clean_environment
    member = service.client_for(service.add_user("not-a-guest-1"))
    assert output(member.submit(Job(**body)).id, member) == "visible\n"


def test_a_guest_cannot_change_its_scripts(guest, output):
    job = guest.submit(sh('for f in program.sh job.1.sh work/own; do echo "$1" >>../$f; done', "é"))
    output(job.id, guest)
    home = Path(job.directory).parent
    texts = {name: (home / name).read_text() for name in ("program.sh", "job.1.sh", "work/own")}
    assert [name for name, text in texts.items() if "é" in text.splitlines()] == ["work/own"]


def test_setup_lines_and_variables_act_inside(guest, output, secret):
    job = sh(
        'echo "$PATH"',
        setup=[f"cat {secret} || echo hidden", "PATH=$PATH:$EXTRA"],
        environment={"EXTRA": "/extra", "LD_DEBUG": "files"},
    )
    job_id = guest.submit(job).id
    first, path = output(job_id, guest).splitlines()
    assert (first, path.rpartition(":")[2]) == ("hidden", "/extra")
    loaded = guest.output(job_id, "stderr")  # the loader names each program that had the variable
    assert (b"needed by cat" in loaded, b"bwrap" in loaded) == (True, False)


def test_a_script_and_its_patterns_act_inside(guest, output, secret):
    text = f'#!/bin/sh\ncat {secret} || echo "hidden from $WHO"\n'
    job = guest.submit(
        Job(script=text, environment={"WHO": "${native_id}"}, patterns=["environment.WHO"])
    )
    assert output(job.id, guest) == f"hidden from {guest.get(job.id).native_id}\n"


def test_a_link_that_is_left_behind_is_not_followed(guest, output, secret, tmp_path):
    job_id = guest.submit(sh('ln -s "$1" link', secret)).id
    output(job_id, guest)
    with pytest.raises(FileError, match="leads out"):
        guest.fetch(job_id, "link", tmp_path / "fetched")
    with pytest.raises(FileError, match="leads out"):
        guest.put(job_id, __file__, "link")


def test_a_requeued_job_is_confined_again(guest, output, secret):
    script = '[ -e ran ] || { touch ran; exec sleep 60; }; cat "$1" || echo hidden'
    job = guest.submit(sh(script, secret))
    eventually(Path(job.directory, "ran").exists)
    guest.requeue(job.id)
    assert output(job.id, guest) == "hidden\n"


def test_a_sweeps_members_are_confined_and_get_their_substitutions(guest, output, secret):
    (template := secret.with_name("input")).write_text("VALUE\n")
    fields = {"substitutions": [Substitution("input", {"VALUE": "{i}"})], "await_uploads": True}
    sweep = guest.submit(sh('cat input "$1" || :', secret, sweep={"i": "1..2"}, **fields))
    guest.put(sweep.id, template)
    guest.start(sweep.id)
    assert [output(sweep.id + member, guest) for member in (1, 2)] == ["1\n", "2\n"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"working_directory": "/tmp"}, "working_directory"),
        *(({stream: "file"}, stream) for stream in ("stdin", "stdout", "stderr")),
        ({"file_systems": [FileSystem("HOME")]}, "file_systems"),
        ({"relative_to": {"executable": "HOME"}}, "relative_to"),
        ({"staging": [Staging("a", file_system="HOME", delete=True)]}, "file_systems"),
        ({"substitutions": [Substitution("a", {"b": ""}, file_system="SCRATCH")]}, "file_systems"),
        ({"staging": [Staging("a", source="FILE:///nowhere")]}, "staging"),
        ({"staging": [Staging("a", target="file:///nowhere")]}, "staging"),
        ({"extensions": {"container": {"image": "a.sif"}}}, "extensions.container"),
        ({"extensions": {"spmd": {"variation": "MPI"}}}, "extensions.spmd"),
    ],
)
def test_what_would_act_outside_is_refused(guest, fields, name):
    with pytest.raises(UnsupportedFeature, match="sandbox") as refusal:
        guest.submit(Job("true", **fields))
    assert name in refusal.value.names


def test_native_options_are_refused_and_a_listed_scheme_is_not():
    sandbox = Sandbox(identities=("*",), command=("/sandbox",), schemes=("https",))
    staging = [Staging("a", source="https://localhost/a")]
    with pytest.raises(UnsupportedFeature) as refusal:
        sandbox.command_for(Job("true", staging=staging, native={"slurm": {"bb": "a"}}), {"mail"})
    assert refusal.value.names == ("native",)
    assert sandbox.command_for(Job("true", native={"slurm": {"mail": "a"}}), {"mail"})


@pytest.mark.parametrize(
    ("owner", "identity", "confined"),
    [
        ("ann", "x509:/O=[Lab]/CN=Ann", True),
        ("visitor", "pam:bob", True),
        ("bob", "bob via x509:/O=[Lab]/CN=portal", True),
        ("ann", "x509:/O=L/CN=Ann", False),
        ("visitors", "visitors", False),
    ],
)
def test_who_is_confined(owner, identity, confined):
    sandbox = Sandbox(identities=("x509:/O=[Lab]/*", "visitor"), command=("/sandbox",))
    assert sandbox.applies_to(Submitter(owner, identity)) is confined


def test_a_guest_has_no_files_without_a_job(guest):
    with pytest.raises(NotAuthorized, match="run in a sandbox"):
        guest.user_files().list()
