"""What expiry removes and what it leaves, and the ways to remove the rest."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from getpass import getuser
from pathlib import Path

import pytest

from besgate import Job, Staging
from besgate.jobdir import leftovers
from besgate.model import NotAuthorized, NotYetDone, Surroundings
from support import eventually, sh
from support.fixtures import LOCAL, SLURM
from support.service import serving
from support.soap import Soap, reference


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    root = tmp_path_factory.mktemp("brief")
    with serving(root, {"jobs.keep_for": 4, "files.roots": [root]}) as service:
        yield service


def home_of(job):
    return Path(job.directory).parent


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in found)


def until_expired(client, *jobs):
    eventually(lambda: not {job.id for job in jobs} & {job.id for job in client.jobs()})


def left_by(client, job):
    return next((each for each in client.leftovers() if each.id == job.id), None)


def test_only_what_a_job_made_and_did_not_deliver_stays(brief, tmp_path):
    client, source = brief.client, tmp_path / "source"
    (source / "deep").mkdir(parents=True)
    for name in ("kept", "changed", "disguised", "deep/file"):
        (source / name).write_text("input")
    staging = [
        Staging("tree", source=source.as_uri()),
        Staging("link", source=source.as_uri(), link=True),
        Staging("sent", target=(tmp_path / "sent").as_uri()),
        Staging("stuck", target="file:///dev/null/nowhere"),
    ]
    script = "echo out; echo 1 >>tree/changed; for f in sent stuck made; do echo $f >$f; done"
    script += "; d=tree/disguised; touch -r $d ../time; echo OUTP >$d; touch -r ../time $d"
    script += "; rm ../time"
    job = client.submit(sh(script, staging=staging, await_uploads=True, environment={"KEY": "x"}))
    client.put(job.id, source / "kept", "uploaded")
    client.start(job.id)
    assert client.wait(job.id, 60).outcome == "staging"
    bare = brief.run(sh("true", staging=staging[:2]))
    until_expired(client, job, bare)

    made = ["stdout", "work/made", "work/stuck", "work/tree/changed", "work/tree/disguised"]
    assert files_in(home_of(job)) == made
    assert (left_by(client, job).path, left_by(client, job).size) == (str(home_of(job)), 27)
    assert (home_of(bare).exists(), left_by(client, bare)) == (False, None)
    assert files_in(source) == ["changed", "deep/file", "disguised", "kept"]


def test_sweeps_and_jobs_of_one_request_leave_only_their_results(brief, tmp_path):
    client = brief.client
    (tmp_path / "input").write_text("input")
    maybe = '[ "$1" = 1 ] || cat input >result'
    sweep = client.submit(sh(maybe, "{i}", sweep={"i": ["1", "2"]}, await_uploads=True))
    client.put(sweep.id, tmp_path / "input")
    client.start(sweep.id)
    ids = [result.id for result in client.submit_all([sh("echo a >result"), sh("true")])]
    sweep, *batch = (client.wait(n, 60) for n in (sweep.id, *ids))
    until_expired(client, sweep, *batch)
    assert files_in(home_of(sweep)) == ["members/2/work/result"]
    assert files_in(group := home_of(batch[0]).parents[1]) == [f"members/{ids[0]}/work/result"]
    assert [r.error for r in client.remove_leftovers([sweep.id, ids[0]])] == [None, None]
    assert (home_of(sweep).exists(), group.exists()) == (False, False)


def test_leftovers_are_listed_and_removed_in_every_front(brief, tmp_path):
    client, soap = brief.client, Soap(brief)
    jobs = [brief.run(sh("head -c 2048 /dev/zero >result", name=name)) for name in "abcd"]
    until_expired(client, *jobs)
    a, b, c, d = jobs
    row = next(
        line for line in brief.cli("leftovers").stdout.splitlines() if a.name in line.split()
    )
    assert "2 KiB" in row
    assert row.split()[-1] == str(home_of(a))
    client.user_files().fetch(f"{home_of(a)}/work/result", tmp_path / "got")
    assert (tmp_path / "got").stat().st_size == 2048

    assert brief.cli("leftovers", "--remove").returncode == 2
    removed = brief.cli("leftovers", "--remove", "--json", a.id, 9999)
    assert [each["id"] for each in json.loads(removed.stdout)] == [a.id]
    assert (removed.returncode, "job 9999" in removed.stderr) == (1, True)

    named = "//own:Leftover[own:Name='b']"
    assert soap.call("own:GetLeftovers").texts(f"{named}/own:Size") == ["2048"]
    reply = soap.call("own:RemoveLeftovers", reference(b.id) + reference(a.id))
    assert reply.faults == ["UnknownActivityIdentifierFault"]

    other = brief.client_for(brief.add_user("stranger"))
    assert list(other.leftovers()) == []
    assert "no leftovers" in other.remove_leftovers([c.id])[0].error.detail
    with pytest.raises(NotAuthorized):
        list(other.leftovers(all_users=True))
    assert [home_of(job).exists() for job in jobs] == [False, False, True, True]

    shutil.rmtree(home_of(d))
    assert left_by(client, d) is None
    assert brief.cli("leftovers", "--remove", "--all").returncode == 0
    assert (home_of(c).exists(), list(client.leftovers())) == (False, [])


def test_everything_goes_on_request_and_on_a_shared_account(brief):
    guest, job = brief.client_for(brief.add_user("guest")), sh("echo out; echo made >result")
    shared = guest.wait(guest.submit(job).id, 60)
    end = datetime.now(UTC) + timedelta(seconds=3.5)
    asked = brief.client.submit(sh("echo made >result", termination_time=end))
    assert (shared.removes_results, asked.removes_results) == (True, True)
    until_expired(brief.client, shared, asked)
    assert (home_of(shared).exists(), home_of(asked).exists()) == (False, False)


def test_status_says_what_will_go_and_when(service):
    def expiry(job):
        return service.cli("status", job.id).stdout.partition("\nexpires")[2].splitlines()[0]

    held, ended = service.client.submit(sh("true", hold=True)), service.run(sh("true"))
    assert "30d after its end: its record and inputs go; what it made" in expiry(held)
    assert f"{ended.expires_at.astimezone():%Y-%m-%d}" in expiry(ended)
    service.cli("modify", ended.id, "--termination-time", "1h")
    assert "all its results" in expiry(ended)
    service.client.cancel(held.id)


def test_changed_settings_hold_for_the_stored_jobs(start_service):
    service = start_service()
    job = service.run(sh("echo made >result"))
    chosen = service.run(sh("true", termination_time=datetime.now(UTC) + timedelta(days=2)))
    service.stop()
    with service.config.open("a") as config:
        config.write("jobs = {keep_for = 1, remove_results = true}\n")
    until_expired(service.start().client, job)
    assert not home_of(job).exists()
    assert service.client.get(chosen.id).expires_at == chosen.expires_at


def test_a_site_can_keep_results_on_shared_accounts(start_service):
    tables = {"jobs": {"keep_for": 1, "remove_results": False}, "backends.local": LOCAL}
    service = start_service(tables)
    guest = service.client_for(service.add_user("guest"))
    job = guest.submit(sh("echo made >result"))
    eventually(lambda: left_by(guest, job))
    assert [each.id for each in service.client.leftovers(all_users=True)] == [job.id]

    service.stop()
    for file in service.state.glob("besgate.db*"):
        file.unlink()
    if not service.postgresql:  # ids begin again with a new state
        again = service.start().client.submit(sh("true", hold=True))
        assert (again.id, again.directory == job.directory) == (job.id, False)


@pytest.mark.parametrize("use", ["link", "link by another name", "working directory"])
def test_nothing_is_purged_from_under_a_job(service, gate, tmp_path, use):
    client, first = service.client, service.run(sh("echo made >result"))
    (alias := tmp_path / "latest").symlink_to(first.directory)
    original = Path(first.directory if use == "link" else alias, "result")
    fields = {"staging": [Staging("result", source=original.as_uri(), link=True)]}
    if use == "working directory":
        fields = {"working_directory": first.directory}
    second = client.submit(gate.job("cat result", **fields))
    with pytest.raises(NotYetDone, match=f"once job {second.id}, which links to it, has ended"):
        client.purge(first.id)
    assert client.get(first.id).linked_by == second.id
    gate.open()
    client.wait(second.id, 60)
    assert client.output(second.id) == b"made\n"
    until_expired(client, first)
    assert not home_of(first).exists()


def test_neither_expiry_nor_removing_leftovers_breaks_a_link(brief):
    client = brief.client

    def linking_to(job):
        entry = Staging("in", source=Path(job.directory).as_uri(), link=True)
        return client.submit(Job("true", staging=[entry], hold=True))

    user = linking_to(first := brief.run(sh("echo made >result")))
    eventually(lambda: client.get(first.id).linked_by == user.id)
    client.cancel(user.id)
    until_expired(client, first)
    user = linking_to(first)
    assert f"job {user.id} links to" in client.remove_leftovers([first.id])[0].error.detail
    assert files_in(home_of(first)) == ["work/result"]
    client.cancel(user.id)


def test_an_original_is_not_taken_for_its_copy(tmp_path):
    (inputs := (home := tmp_path / "home") / "work/inputs").mkdir(parents=True)
    (inputs / "file").write_text("input")
    leftovers.note_copies(home, inputs)
    inputs.symlink_to(inputs.rename(tmp_path / "originals"))
    for _ in range(2):
        leftovers.keep_results(home)
    assert (files_in(tmp_path / "originals"), files_in(home)) == (["file"], ["work/inputs"])


@pytest.mark.slurm
def test_nothing_of_the_schedulers_backend_is_taken_for_a_result(start_service, cluster, tmp_path):
    tables = {"jobs.keep_for": 2, "backends.slurm": SLURM}
    service, shell = start_service(tables, cluster.environment), Surroundings(account=getuser())
    script = "#!/bin/sh\n#SBATCH --output=log\necho said; echo made >result"
    jobs = [
        service.client.submit(job)
        for job in (
            Job(script=script),
            sh("echo said", surroundings=shell, submit_directory=str(tmp_path)),
            sh("true", sweep={"i": "1..2"}),
        )
    ]
    until_expired(service.client, *jobs)
    left = [files_in(Path(each.path)) for each in service.client.leftovers()]
    assert left == [["work/log", "work/result"], ["stdout"]]
