"""Jobs that wait for other jobs."""

import pytest

from besgate import Staging
from besgate.model import InvalidRequest
from support import sh
from support.fixtures import LOCAL
from support.soap import jsdl

KINDS = ("after_success", "after_failure", "after_any")


@pytest.mark.parametrize(
    ("script", "outcomes"),
    [
        ("true", ["succeeded", "dependency", "succeeded"]),
        ("false", ["dependency", "succeeded", "succeeded"]),
    ],
)
def test_on_a_job_that_has_ended_already(service, script, outcomes):
    first = service.run(sh(script))
    assert [service.run(sh("true", **{kind: [first.id]})).outcome for kind in KINDS] == outcomes


def test_a_chain_ends_with_its_first_link_and_says_why(service):
    client = service.client
    first, other = (client.submit(sh("true", hold=True)) for _ in range(2))
    second = client.submit(sh("true", after_success=[first.id, other.id], sweep={"i": "1..2"}))
    third = client.submit(sh("true", after_success=[second.id]))
    client.cancel(first.id)
    ended = client.wait(third.id, 60)
    assert (ended.state, ended.outcome, ended.attempts) == ("Failed", "dependency", 0)
    assert f"job {first.id} succeeded, which ended as cancelled" in client.get(second.id).reason
    client.cancel(other.id)


def test_staging_counts_on_both_sides(service, gate, tmp_path):
    between = (tmp_path / "between").as_uri()
    writer = service.client.submit(gate.job("echo made >f", staging=[Staging("f", target=between)]))
    reader = sh("cat g", staging=[Staging("g", source=between)], after_success=[writer.id])
    reader = service.client.submit(reader)
    gate.open()
    assert service.client.wait(reader.id, 60).outcome == "succeeded"
    assert service.client.output(reader.id) == b"made\n"

    undelivered = service.client.submit(sh("true", staging=[Staging("absent", target=between)]))
    assert service.run(sh("true", after_success=[undelivered.id])).outcome == "dependency"


def test_across_backends_and_a_crash(start_service, gate):
    service = start_service({f"backends.{name}": {"driver": "local"} | LOCAL for name in "ab"})
    first = service.client.submit(gate.job(backend="a"))
    second = service.client.submit(sh("true", backend="b", after_success=[first.id], hold=True))
    gate.wait_for_start()
    service.kill()
    gate.open()
    service.start().client.wait(first.id, 60)
    service.client.purge(first.id)
    assert service.client.get(second.id).waits_for == ("release",)
    assert service.client.wait(service.client.release(second.id).id, 60).outcome == "succeeded"


def test_only_on_ones_own_jobs(service):
    theirs = service.run(sh("true"))
    client = service.client_for(service.add_user("dependent"))
    for job_id in (theirs.id, 2**40):
        with pytest.raises(InvalidRequest, match=f"after_any: you have no job {job_id};"):
            client.submit(sh("true", after_any=[job_id]))


def test_by_soap_and_the_cli(service, soap):
    first = service.run(sh("false"))
    second = soap.create(jsdl(rest=f"<more:AfterFailure>{first.id}</more:AfterFailure>")).job_id
    ran = service.cli("run", "--clean-environment", "--after-failure", second, "--", "true")
    assert (ran.returncode, f"job {second} failed, which has succeeded" in ran.stderr) == (
        125,
        True,
    )
