"""Whether the CLI is on the cluster itself, and what a job takes along from there."""

import base64
import grp
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from besgate.cli import shell
from besgate.config import Config, ServerConfig
from besgate.model import Job, Node, codec
from besgate.model.access import Shell, boot_id
from besgate.process.login import Login
from besgate.service.cluster import Cluster
from support.service import isolated_environment, run_cli, serving

ME, HOST = Login.current().user, socket.gethostname()
HERE = {"account": ME, "host": HOST, "boot_id": boot_id()}
# The CLI, printing the jobs that it would send to a service which takes it to be on the cluster.
SENDER = """
import os, sys
from besgate import cli, client
from besgate.cli import shell
def show(_, jobs, **options):
    print(client.wire.dump(jobs if isinstance(jobs, list) else [jobs]).decode(), flush=True)
    os._exit(0)
client.Client.submit = client.Client.submit_all = show
shell.is_on_cluster = lambda *_: True
cli.main()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = {"server.login_nodes": ["login*.Example.org"]}
    tables["plugins.map.rules"] = [{"identity": "gateway", "portal": True}]
    with serving(tmp_path_factory.mktemp("origin"), tables) as service:
        yield service


def on_cluster(client, **changes):
    return client.request("GET", f"/me?{urlencode(HERE | changes)}")["on_cluster"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"account": "another"}, False),
        ({"user": "another"}, False),
        ({"backend": "absent"}, False),
        ({"boot_id": "of a laptop with the same name"}, False),
        ({"host": "container"}, False),
        ({"host": "container", "via": "socket"}, True),
        ({"host": "laptop", "boot_id": "b", "via": "socket"}, False),
        ({"host": "login2", "boot_id": "b", "via": "personal"}, True),
        ({"host": "login2.example.org", "boot_id": "b"}, True),
        ({"host": "login2.example.org", "boot_id": "b", "account": "another"}, False),
    ],
)
def test_the_service_says_who_is_on_the_cluster(site, changes, expected):
    assert on_cluster(site.client, **changes) is expected


def test_portals_users_and_tokens_for_templates_are_never_on_it(site):
    gateway = site.add_user("gateway", "admin")
    assert on_cluster(site.client_for(gateway))
    assert not on_cluster(site.client_for(gateway, on_behalf_of="carol"))
    assert not on_cluster(site.client_for(site.add_user("narrow", templates=["blast"])))


def test_ssh_never_counts_and_costs_no_request():
    assert not shell.is_on_cluster(SimpleNamespace(url="ssh://localhost"), None, None)


@pytest.mark.parametrize(
    ("host", "backend", "confinement", "expected"),
    [
        ("n1", None, None, True),
        ("n1.example.org", None, None, True),
        ("n2", None, None, True),
        ("n2.elsewhere.org", None, None, False),
        ("localhost", None, None, False),
        ("far1", None, None, False),
        ("n1", "far", None, False),
        ("n1", None, "your jobs run in a sandbox", False),
    ],
)
def test_the_nodes_that_have_our_files_count(host, backend, confinement, expected):
    nodes = {"near": ["n1", "n2.example.org", "localhost"], "far": ["far1"]}
    targets = {name: SimpleNamespace(shares_files=name == "near") for name in nodes}
    inventory = lambda name: SimpleNamespace(nodes=[Node(name=each) for each in nodes[name]])  # noqa: E731
    cluster = Cluster(
        Config(server=ServerConfig(), backends={name: {"driver": "local"} for name in nodes}),
        SimpleNamespace(backends=SimpleNamespace(inventory=inventory)),
        SimpleNamespace(backends=targets, confinement=lambda *_: confinement),
    )
    caller = SimpleNamespace(
        on_behalf_of=None, is_limited=False, submitter=None, login=lambda _: Login.current()
    )
    described = Shell(account=ME, host=host, boot_id="another", via="network")
    assert cluster.has_shell(caller, described, None, backend) is expected


@pytest.fixture
def place(tmp_path):
    """A directory with a job in each form, by the link that the shell knows it by."""
    (real := tmp_path / "real").mkdir()
    (real / "job.sh").write_text("#!/bin/sh\npwd -P\n")
    (real / "job.json").write_text('{"executable": "pwd"}')
    (link := tmp_path / "link").symlink_to(real)
    return link


@pytest.fixture
def sent(place, tmp_path):
    def submit(*words, environment=(), **options):
        variables = isolated_environment(tmp_path) | {"BESGATE_URL": "unix:/unused", "PWD": place}
        command = [sys.executable, "-c", SENDER, "submit", *words]
        printed = subprocess.check_output(
            command, env=dict(environment) or variables, cwd=place, **options
        )
        return [codec.load(job, Job) for job in json.loads(printed)]

    return submit


def test_the_shell_is_sent_as_it_was_given(sent, place):
    given = {"BESGATE_URL": "unix:/unused", "LANG": "C", "a b": "x=\n\x1b", "RAW": "\udcff"}

    def unusual():
        os.umask(0o027)
        resource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))

    (job,) = sent("job.sh", environment=given | {"BESGATE_TOKEN": "t"}, preexec_fn=unusual)
    taken = job.surroundings
    assert taken.environment == given
    assert b"BESGATE_TOKEN" not in base64.b64decode(taken.variables)
    assert (taken.account, taken.host, taken.umask, taken.limits["nofile"]) == (ME, HOST, 0o27, 321)
    assert taken.group == grp.getgrgid(os.getegid()).gr_name
    assert taken.script_path == str(place.resolve() / "job.sh")


@pytest.mark.parametrize(
    ("words", "directory", "has_surroundings"),
    [
        ("job.sh", "real", True),
        ("-- pwd", "link", True),
        ("--chdir sub -- pwd", "link/sub", True),
        ("--clean-environment -- pwd", "link", False),
        ("--in job.json job.sh", None, True),
        ("--link /etc -- pwd", None, True),
        ("--await-uploads -- pwd", None, True),
        ("job.json", None, False),
        ("--app blast", None, False),
        ("--app blast --chdir .", "link", False),
    ],
)
def test_what_a_job_takes_from_the_cluster(sent, tmp_path, words, directory, has_surroundings):
    (job,) = sent(*words.split())
    named = job.working_directory or job.submit_directory
    assert named == (directory and str(tmp_path / directory))
    assert bool(job.surroundings) is has_surroundings


def test_each_of_several_files_is_read_as_if_alone(sent):
    assert [bool(job.surroundings) for job in sent("job.json", "job.sh")] == [False, True]


@pytest.mark.parametrize("job", ["job.sh", "-- pwd -P"])
@pytest.mark.parametrize("host", [HOST, "login1.example.org", "laptop"])
def test_only_a_job_from_the_cluster_gets_the_directory_and_variables(site, place, host, job):
    environment = site.client_environment | {"GENOME": "hg38"}
    flags = "run", "--setup", 'echo "[$GENOME]"', *job.split()
    ran = site.cli_on(host, *flags, environment=environment, cwd=place)
    variable, directory = ran.stdout.splitlines()
    is_here = host != "laptop"
    assert (Path(directory) == place.resolve()) is is_here
    assert variable == ("[hg38]" if is_here else "[]")


def test_a_variable_is_passed_by_its_name_from_anywhere(site):
    words = "laptop", "run", "-e", "GENOME", "--", "printenv", "GENOME"
    ran = site.cli_on(*words, environment=site.client_environment | {"GENOME": "hg 38=$x"})
    assert ran.stdout == "hg 38=$x\n"
    refused = site.cli_on(*words)
    assert (refused.returncode, "'GENOME' is not set" in refused.stderr) == (125, True)


@pytest.mark.all_plugins
@pytest.mark.usefixtures("every_plugin")
@pytest.mark.parametrize("form", [[], ["--json"], ["--jsdl"]])
@pytest.mark.parametrize("directive", ["", "#SBATCH --export=ALL,SECRET", "#$ -v SECRET"])
def test_check_reads_a_job_as_submit_would_and_shows_no_variable(place, tmp_path, directive, form):
    (place / "job.sh").write_text(f"#!/bin/sh\n{directive}\ntrue\n")
    environment = isolated_environment(tmp_path) | {"SECRET": "hunter2"}
    words = "check", "--backend", "local", *form, "job.sh"
    checked = run_cli(*words, environment=environment, cwd=place)
    assert "hunter2" not in checked.stdout + checked.stderr
    assert checked.returncode == 0, checked.stderr
    assert (str(place.resolve()) in checked.stdout) is not bool(form)
