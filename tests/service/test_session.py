"""The one door: a `Session` has the client's words, and only its caller's rights."""

import inspect
from getpass import getuser
from unittest import mock

import pytest

from besgate import Client, Job
from besgate.hookspecs import Session
from besgate.model import FileError, KeyConflict, NotAuthorized, NotYetDone, Role, UnknownJob, codec
from besgate.process.pool import Worker
from besgate.service.jobs import control
from besgate.store.pending import StoredLeftovers
from besgate.store.records import JOBS_PER_PIECE, LeftoverRow


def public(cls):
    return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"}


def test_it_has_the_clients_methods():
    """But for those about HTTP itself, and a plugin's route."""
    assert public(Client) - public(Session) == {"close", "read_outputs", "request", "templates"}


def test_rest_gives_what_the_session_gives(front):
    token = front.add_user("ann")
    status, job = front.request("POST", "/api/v1/jobs", token, b'{"executable": "true"}')
    assert (status, job) == (201, codec.dump(front.session(token).get(job["id"])))


def test_a_key_gives_the_same_job_again(front):
    ann = front.session(front.add_user("ann"))
    first = ann.submit(Job("true"), key="k")
    assert ann.submit(b'{"executable": "true"}', key="k").id == first.id
    with pytest.raises(KeyConflict):
        ann.submit(Job("false"), key="k")


@pytest.mark.parametrize("method", ["get", "events", "description", "output", "files", "cancel"])
def test_anothers_job_does_not_exist(front, method):
    ann, bob = (front.session(front.add_user(name)) for name in ("ann", "bob"))
    job = ann.submit(Job("true"))
    assert ([each.id for each in ann.jobs()], bob.jobs(), bob.find([job.id])) == ([job.id], [], {})
    for job_id in (job.id, 2**63, -(2**64)):
        with pytest.raises(UnknownJob):
            getattr(bob, method)(job_id)


@pytest.mark.parametrize(
    ("holder", "method", "argument"),
    [
        ({"role": Role.OBSERVER}, "submit", Job("true")),
        ({"read_only": True}, "submit_all", [Job("true")]),
        ({"templates": ["count"]}, "submit", Job("true")),
        ({"role": Role.OBSERVER, "metrics": True}, "jobs", None),
        ({}, "set_accepting", False),
    ],
)
def test_permissions_are_behind_it(front, holder, method, argument):
    with pytest.raises(NotAuthorized):
        getattr(front.session(front.add_user("ann", **holder)), method)(argument)


def test_a_leftover_that_the_worker_says_nothing_of_is_refused_and_kept(front, monkeypatch):
    ann, leftovers = front.session(front.add_user("ann")), front.service.store.leftovers
    row = LeftoverRow(id=7, owner="ann", account=getuser(), name=None, home="/j/0/7", ended_at=0)
    monkeypatch.setattr(StoredLeftovers, "get", lambda *_: [row])
    monkeypatch.setattr(StoredLeftovers, "forget", mock.Mock())
    monkeypatch.setattr(Worker, "call", mock.AsyncMock(return_value={}))
    (result,) = ann.remove_leftovers([7])
    assert isinstance(result.error.exception, FileError)
    assert not leftovers.forget.called


def test_a_file_goes_in_and_comes_out_as_a_stream(front):
    async def pieces():
        yield b"one, "
        yield b"two"

    async def joined(stream):
        return b"".join([piece async for piece in stream])

    ann = front.session(front.add_user("ann"))
    job = ann.submit(Job("true", await_uploads=True))
    assert ann.put(job.id, pieces(), "in/data").size == 8
    assert front.run(joined(ann.fetch(job.id, "in/data"))) == b"one, two"


def test_a_wait_that_times_out_says_where_the_job_is(front):
    ann = front.session(front.add_user("ann"))
    with pytest.raises(TimeoutError, match="job 1 is still Pending"):
        ann.wait(ann.submit(Job("true")).id, 0.01)


def test_a_request_that_the_engine_has_not_answered_is_kept(front, monkeypatch):
    monkeypatch.setattr(control, "_ANSWER_SECONDS", 0.01)
    ann = front.session(front.add_user("ann"))
    with pytest.raises(NotYetDone, match="the request to hold job 1 is stored"):
        ann.hold(ann.submit(Job("true")).id)


def test_a_request_for_many_jobs_is_read_and_stored_in_pieces(front, monkeypatch):
    monkeypatch.setattr(control, "_ANSWER_SECONDS", 0.01)
    ann, store = front.session(front.add_user("ann")), front.service.store
    sweep = ann.submit(Job("true", sweep={"i": f"1..{JOBS_PER_PIECE + 100}"})).id
    monkeypatch.setattr(store.requests, "add", add := mock.Mock(wraps=store.requests.add))
    with pytest.raises(NotYetDone, match=f"for {JOBS_PER_PIECE + 100} members of sweep 1"):
        ann.hold(sweep)
    assert [len(call.args[0]) for call in add.call_args_list] == [JOBS_PER_PIECE, 101]
    monkeypatch.setattr(store.jobs, "get", get := mock.Mock(wraps=store.jobs.get))
    ids = [*range(2, JOBS_PER_PIECE + 102), 2]
    assert [(each.id, each.error) for each in ann.control("cancel", ids)] == [
        (n, None) for n in ids
    ]
    assert [len(call.args[0]) for call in get.call_args_list] == [JOBS_PER_PIECE, 100]
