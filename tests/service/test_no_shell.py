"""Whoever has no shell on an account reaches only their own jobs' files, and no local address."""

import socket
from functools import partial
from pathlib import Path

import pytest

from besgate import FileSystem, Job, Resources, Staging
from besgate.backend import Rejected
from besgate.builtin.map.grid_mapfile import GridMapfile
from besgate.hookspecs.staging import ForbiddenAddress, check_address
from besgate.jobdir import confinement
from besgate.model import Change, FileError, NotAuthorized, UnsupportedFeature
from besgate.process.login import Login
from besgate.worker import files
from besgate.worker.staging.servers import guarded
from support import ROOT, servers, sh
from support.service import run_cli, serving
from support.soap import XMLNS, Soap

ME = Login.current().user
TEMPLATE = f"""<jsdl:JobDefinition {XMLNS}><jsdl:JobDescription><jsdl:Application>
  <jsdl:ApplicationName>{{name}}</jsdl:ApplicationName><posix:POSIXApplication>
  <posix:Executable>cat</posix:Executable>{{program}}</posix:POSIXApplication>
</jsdl:Application>{{staging}}</jsdl:JobDescription></jsdl:JobDefinition>"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Ann and Bob come through a portal. Bob has a finished job with a result."""
    root = tmp_path_factory.mktemp("no-shell")
    (folder := root / "templates").mkdir()
    (root / "reference").write_text("the site's")
    program = "<posix:Argument>-u</posix:Argument><posix:Input>in</posix:Input>"
    program += f"<posix:Output>{root}/log</posix:Output>"
    staging = f"""<jsdl:DataStaging><jsdl:FileName>in</jsdl:FileName>
      <jsdl:Source><jsdl:URI>file://{root}/reference</jsdl:URI></jsdl:Source></jsdl:DataStaging>"""
    common = f"<posix:WorkingDirectory>{root}</posix:WorkingDirectory>"
    (folder / "a.jsdl").write_text(TEMPLATE.format(name="ref", program=program, staging=staging))
    (folder / "b.jsdl").write_text(TEMPLATE.format(name="common", program=common, staging=""))
    tables = {
        "plugins.templates.directory": folder,
        "plugins.map.rules": [
            {"identity": "gateway", "portal": True, "accounts": [ME], "shell": True},
            {"identity": "staff via gateway", "accounts": [ME], "shell": True},
        ],
        "files.roots": [root],
        "staging": {"hosts": ["*", "127.0.0.1"], "attempts": 1},
    }
    with serving(root, tables) as site:
        portal = site.add_user("gateway")
        site.ann, site.bob, site.staff = (
            site.client_for(portal, on_behalf_of=name) for name in ("ann", "bob", "staff")
        )
        site.guest = site.client_for(site.add_user("guest"))
        site.bobs = Path(run(site.bob, sh("echo private >result")).directory)
        yield site


def run(client, job):
    return client.wait(client.submit(job).id, 60)


def test_the_accounts_files_are_for_those_with_a_shell(site):
    for client in (site.ann, site.guest):
        theirs = client.user_files()
        for act in (theirs.list, partial(theirs.remove, recursive=True)):
            with pytest.raises(NotAuthorized, match="not known to be your own shell"):
                act(str(site.bobs))
    assert [entry.name for entry in site.staff.user_files().list(str(site.bobs)).entries] == [
        "result"
    ]


def test_the_job_keeps_what_was_decided_of_its_submitter(site):
    token = site.client.create_token(templates=["common"]).secret
    clients = site.client, site.staff, site.client_for(token), site.ann, site.guest
    ids = [run(client, Job(application="common")).id for client in clients]
    with site.store() as store:
        kept = [(job.removes_results, job.reach) for _, job in sorted(store.jobs.get(ids).items())]
    assert kept == [(False, None), (False, None), (False, []), (True, []), (True, [])]


def test_a_job_names_no_file_but_its_owners(site):
    bobs, result = str(site.bobs), f"file://{site.bobs}/result"
    own = Path(run(site.ann, sh("true")).directory)
    for fields in (
        {"working_directory": bobs},
        {"working_directory": ".", "relative_to": {"working_directory": "TMP"}},
        {"working_directory": "~"},
        {"stdin": "~/.ssh/id_ed25519"},
        {"stdout": "~/.profile"},
        {"stdin": f"{bobs}/result"},
        {"stdout": f"{bobs}/result"},
        {"stderr": "../program.sh"},
        {"stdout": "${name}", "name": f"{bobs}/result", "patterns": ["stdout"]},
        {"stdout": "${X}/result", "environment": {"X": bobs}, "patterns": ["stdout"]},
        {"stdout": "${USER}/result", "secret_environment": {"USER": bobs}, "patterns": ["stdout"]},
        {"stdout": "${TMPDIR}/x", "patterns": ["stdout"]},
        {"stdout": "a/.${if_directory}x${end_if}./x", "patterns": ["stdout"]},
        {"staging": [Staging("x", source=result)]},
        {"staging": [Staging("x", source=result, link=True)]},
        {"staging": [Staging("x", target=result)]},
        {"staging": [Staging("x", target=f"file://{own.parent}/program.sh")]},
        {"staging": [Staging("x", source=f"file://{own}/%2E%2E/../{site.bobs.parent.name}/work")]},
        {"staging": [Staging(bobs[1:], file_system="ROOT", delete=True)]},
    ):
        for client in (site.ann, site.guest):
            with pytest.raises(NotAuthorized, match="only the files of your own jobs") as refusal:
                client.submit(sh("true", **fields))
            assert refusal.value.names == (next(iter(fields)),)
    assert (site.bobs / "result").read_text() == "private\n"


def test_their_own_files_and_earlier_results_are_theirs(site):
    sweep = run(site.ann, sh("echo {n} >out", sweep={"n": "1..2"}))
    member = site.ann.get(sweep.id + 2).directory
    staging = [
        Staging("copy", source=f"file://{member}/out"),
        Staging("link", source=f"file://{member}/out", link=True),
        Staging("copy", target=f"file://{member}/back"),
    ]
    named = {"stdout": "${name}-${native_id}.out", "patterns": ["stdout"], "stderr": "/dev/null"}
    job = run(site.ann, sh("cat copy link", staging=staging, working_directory="a/b", **named))
    assert (job.outcome, site.ann.output(job.id)) == ("succeeded", b"2\n2\n")
    assert (Path(member, "back").read_text(), site.ann.output(job.id, "stderr")) == ("2\n", b"")
    scratch = {"file_systems": [FileSystem("SCRATCH", unique_id="mine")], "working_directory": "."}
    job = run(site.ann, sh("touch kept", relative_to={"working_directory": "SCRATCH"}, **scratch))
    assert [file.path for file in site.ann.files(job.id)] == ["kept"]


@pytest.mark.parametrize(
    "swap",
    [
        "ln -sf {bobs}/result ../stdout; ln -s {bobs}/result result",
        "cd ..; ln -sf {bobs}/result stdout; mv work old; ln -s {bobs} work",
    ],
    ids=["file", "directory"],
)
def test_no_link_leads_to_anothers_files(site, swap, tmp_path):
    with servers.scripted() as server:
        staging = [Staging("result", target=f"{server.url}/result")]
        job = run(site.ann, sh(swap.format(bobs=site.bobs), staging=staging))
        assert (job.outcome, server.connections) == ("staging", 0)
    with pytest.raises(FileError, match="leads out"):
        site.ann.output(job.id)
    with pytest.raises(FileError, match="leads out"):
        site.ann.fetch(job.id, "result", tmp_path / "result")
    source = f"file://{job.directory}/result"
    for entry in (
        Staging("x", source=source),
        Staging("x", source=source, link=True),
        Staging("x", source=f"file://{job.directory}/"),
        Staging("x", target=source),
    ):
        assert "leads out" in run(site.ann, sh("touch x", staging=[entry])).reason
    removing = sh(swap.format(bobs=site.bobs), staging=[Staging("result", delete=True)])
    run(site.ann, removing)
    assert (site.bobs / "result").read_text() == "private\n"


@pytest.mark.parametrize(("name", "checked"), [(".", "d"), (".", "d/f"), ("d/f", "d/f")])
def test_a_listing_follows_no_link_that_comes_after_its_check(tmp_path, monkeypatch, name, checked):
    def check_and_swap(base, inner, *more):
        path = check(base, inner, *more)
        if inner == checked and not own.is_symlink():
            own.rename(tmp_path / "old")
            own.symlink_to(other)
        return path

    own, other, check = tmp_path / "work/d", tmp_path / "other", confinement.confined
    for folder in (own, other):
        folder.mkdir(parents=True)
        (folder / "f").touch()
    for module in (confinement, files):
        monkeypatch.setattr(module, "confined", check_and_swap)
    place = files.NamedFile(None, own.parent, name)
    with pytest.raises(Rejected, match="Not a directory"):
        files.list_files(place, (), "") if name == "." else list(
            files.describe_files(place, (name,))
        )


def test_whoever_has_lost_their_shell_reads_no_more_through_an_earlier_job(start_service, tmp_path):
    rules = [{"identity": "ann", "accounts": [ME], "shell": True}]
    service = start_service({"plugins.map.rules": rules})
    ann = service.client_for(service.add_user("ann"))
    (common := tmp_path / "common").mkdir()
    job = run(ann, sh("echo own; touch file", working_directory=str(common)))
    assert [file.path for file in ann.files(job.id)] == ["file"]
    service.stop()
    service.config.write_text(service.config.read_text().replace("= true", "= false"))
    service.start()
    with pytest.raises(NotAuthorized, match="not yours alone"):
        ann.files(job.id)
    assert ann.output(job.id) == b"own\n"


def test_what_a_template_names_is_the_sites_choice(site):
    job = run(site.ann, Job(application="ref"))
    assert (job.outcome, site.ann.output(job.id)) == ("succeeded", b"the site's")
    with pytest.raises(NotAuthorized, match="not yours alone"):
        site.ann.files(run(site.ann, Job(application="common")).id)
    with pytest.raises(NotAuthorized, match="stdin can name only"):
        site.ann.submit(Job(application="common", stdin="reference"))


def test_staging_reaches_only_the_loopback_address_that_is_listed(site):
    def fetched(client, source):
        return run(client, sh("cat x", staging=[Staging("x", source=source)]))

    with servers.scripted() as listed, servers.scripted("127.0.0.2") as other:
        listed.answers["/x"] = other.answers["/x"] = b"x"
        listed.answers["/on"] = lambda request: request.reply(b"", 302, Location=f"{other.url}/x")
        with pytest.raises(NotAuthorized, match=r"127\.0\.0\.2 is a loopback address"):
            fetched(site.ann, f"{other.url}/x")
        # The second is a name to all but the resolver.
        for source in (f"{listed.url}/on", f"http://127.2:{other.server_port}/x"):
            assert "127.0.0.2 is a loopback address" in fetched(site.ann, source).reason
        assert other.connections == 0
        assert fetched(site.ann, f"{listed.url}/x").outcome == "succeeded"
        assert fetched(site.staff, f"{listed.url}/on").outcome == "succeeded"


def test_a_connection_is_checked_whatever_its_name_meant_before():
    with servers.scripted() as server:
        with guarded(["*"]), pytest.raises(ForbiddenAddress):
            socket.create_connection(server.server_address)
        with guarded(["localhost"]):
            socket.create_connection(server.server_address).close()


@pytest.mark.parametrize(
    "address",
    ["127.8.9.1", "::1", "0.0.0.0", "::", "169.254.7.7", "fe80::1%lo", "::ffff:169.254.7.7"],
)
def test_the_addresses_that_must_be_listed(address):
    with pytest.raises(ForbiddenAddress):
        check_address(address, ["*", "127.*", "example.org"])
    check_address(address, [address])
    check_address("192.0.2.1", [])


def test_a_site_of_templates_gives_nobody_more_than_their_programs(start_service, tmp_path):
    (folder := tmp_path / "templates").mkdir()
    (folder / "count.jsdl").write_bytes((ROOT / "examples/templates/count.jsdl").read_bytes())
    (folder / "cat.jsdl").write_text(TEMPLATE.format(name="cat", program="", staging=""))
    templates = {"directory": folder, "only": True, "allow": {"cat": ["-n", "OMP_*"]}}
    service = start_service({"plugins.templates": templates})
    client = service.client
    with servers.scripted() as server:
        for entry in (
            Staging("p", target=f"file://{tmp_path}/.bash_profile"),
            Staging("p", source=f"{server.url}/p"),
        ):
            with pytest.raises(NotAuthorized):
                client.submit(Job(application="count", staging=[entry]))
    for fields in (
        {"arguments": ["--files0-from=names"]},
        {"arguments": ["-l", "--", "-c"]},
        {"arguments": ["@options"]},
        {"environment": {"LD_PRELOAD": "./x.so"}},
        {"default_environment": {"BASH_ENV": "x"}},
        {"secret_environment": {"BASH_ENV": "x"}},
        {"sweep": {"PATH": ["."]}},
    ):
        with pytest.raises(UnsupportedFeature, match="is not for you to set"):
            client.submit(Job(application="count", **fields))
    allowed = {"arguments": ["-n", "-"], "environment": {"OMP_PLACES": "cores"}}
    assert (
        run(client, Job(application="cat", sweep={"i": "1..2"}, **allowed)).outcome == "succeeded"
    )
    threads = {"OMP_NUM_THREADS": "2"}
    held = client.submit(
        Job(application="count", arguments=["-1.5"], environment=threads, hold=True)
    )
    client.modify(held.id, Change(resources=Resources(wall_time=600)))


def test_a_templates_options_are_for_those_with_a_shell(site):
    job = Job(application="ref", arguments=["-n"])
    token = site.client.create_token(templates=["ref"]).secret
    for client in (site.ann, site.client_for(token)):
        with pytest.raises(UnsupportedFeature, match="'-n' is not for you to set"):
            client.submit(job)
    assert run(site.staff, job).outcome == "succeeded"


def test_a_description_that_is_sent_again_gets_its_template_once(site):
    first = site.client.description(site.client.submit(Job(application="ref", arguments=["-"])).id)
    assert site.client.description(site.client.submit(first).id) == first


def test_a_mapfiles_account_is_ones_own_unless_it_has_several_subjects(tmp_path):
    (path := tmp_path / "map").write_text('"/CN=A" a,team\n"/CN=A" a\n"/CN=B" team\n')
    mapfile = GridMapfile(path)
    assert [set(mapfile.grant(f"x509:/CN={cn}").shell_accounts) for cn in "AB"] == [{"a"}, set()]


def test_a_filter_for_a_shared_account_gives_a_fault_and_no_partial_list(start_service):
    service = start_service()
    ann = Soap(service, "ann", token := service.add_user("ann"))
    service.client_for(token).submit(sh("true"))
    assert len(ann.filtered(f"<UserName>{ME}</UserName>").texts("//own:Id")) == 1
    service.client_for(service.add_user("bob")).submit(sh("true"))
    reply = ann.filtered(f"<UserName>{ME}</UserName>")
    assert (reply.faults, reply.texts("//own:Id")) == (["NotAuthorizedFault"], [])


def test_doctor_says_that_jobs_on_one_account_are_not_kept_apart(site, tmp_path):
    said = run_cli("doctor", "--state", tmp_path / "state", environment=site.environment)
    assert (said.returncode, "each other's files unless" in said.stdout) == (0, True)
