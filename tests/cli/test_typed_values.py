"""What people type becomes what they meant, or an error."""

import json

import pytest

from besgate import Job, Staging
from besgate.cli.job_flags import sweep_values
from besgate.model import InvalidRequest
from besgate.process.login import Login
from besgate.service.submit import sweeps
from besgate.service.submit.files import with_home
from support import sh
from support.sweeps import read


def values(text):
    job = Job("x", ["{x}"], sweep={"x": sweep_values("x", text)})
    sweeps.checked_size(read(job), 10_000)
    return [member.job.arguments[0] for member in sweeps.members(read(job), ())]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1, 2, 3", ["1", "2", "3"]),
        (" a ,b ", ["a", "b"]),
        ("1\n2\r\n3\n", ["1", "2", "3"]),
        ("1 .. 3", ["1", "2", "3"]),
        ("0.5..2.5", ["0.5", "1.5", "2.5"]),
        ("1e-3..3e-3:1e-3", ["0.001", "0.002", "0.003"]),
        ("1e2..3E2:1e2", ["100", "200", "300"]),
        ("1e-3,3.10,007,-1", ["1e-3", "3.10", "007", "-1"]),
        ("../a,b/../c,..", ["../a", "b/../c", ".."]),
        ("New York,5'UTR,f(x)", ["New York", "5'UTR", "f(x)"]),
        ("1-3,4-6", ["1-3", "4-6"]),
        ("2027-01-31", ["2027-01-31"]),
        ("""'a', "b, c","",'1..2'""", ["a", "b, c", "", "1..2"]),
        ('"1-3"', ["1-3"]),
    ],
)
def test_a_sweeps_values_are_what_was_meant(typed, meant):
    assert values(typed) == meant


@pytest.mark.parametrize(
    "typed",
    [
        *("", "a,b,", ",a", "a,,b", "1e-3..1e-1", "1e1..1e3", "0..0.5", "0.1..0.9", "10..1"),
        *("1...5", "1..", "..5", "a..e", "1..10..2", "1..3,7", "1,2,...,9", "1,2,\u2026,9"),
        *("{1..5}", "[1,2]", "(1, 2)", "[1]", "range(5)", "range(1,5)", "1..9 step 2"),
        *("1-10", "1:10", "0:0.1:1", "1-9%2", "1-3,7", "1\u20135", "1 2 3", "a;b", "data/*.csv"),
    ],
)
def test_what_is_not_a_sweeps_values_is_refused(typed):
    with pytest.raises(InvalidRequest, match="sweep"):
        values(typed)


def test_a_number_in_json_stays_as_it_is_written(service):
    job = """{"executable": "echo", "arguments": ["{v}"], "clean_environment": true,
              "sweep": {"v": [3.10, 1e-5, 2]}}"""
    batch = service.http("POST", "/api/v1/bulk/jobs", data=f'{{"jobs": [{job}]}}').json()
    for job_id in (service.client.submit(job.encode()).id, batch["results"][0]["id"]):
        members = service.client.wait(job_id, 60).member_ids
        assert [service.client.output(n) for n in members] == [b"3.10\n", b"1e-5\n", b"2\n"]
    typed = service.cli("check", "--backend", "local", "--json", "-", input=job)
    assert json.loads(typed.stdout)["sweep"] == {"v": ["3.10", "1e-5", "2"]}


def test_a_tilde_is_the_home_directory(service):
    ended = service.run(sh("true", working_directory="~"))
    assert (ended.outcome, ended.directory) == ("succeeded", Login.current().home)
    job = with_home(Job("~/bin/x", ["~/a"], working_directory="~/x", stdout="~/o", stderr="~e"))
    assert (job.executable, job.working_directory, job.stdout) == ("bin/x", "x", "o")
    assert job.relative_to == dict.fromkeys(("executable", "working_directory", "stdout"), "HOME")
    assert (job.arguments, job.stderr) == (("~/a",), "~e")


@pytest.mark.parametrize(
    "fields",
    [
        {"working_directory": "~bob"},
        {"stdout": "~bob/o"},
        {"staging": [Staging("~/f", source="file:///f")]},
    ],
)
def test_a_tilde_that_cannot_be_expanded_is_refused(service, fields):
    with pytest.raises(InvalidRequest, match="~"):
        service.client.submit(sh("true", **fields))
