"""The one door: a `Session` has the client's words, and only its caller's rights."""

import inspect

import pytest

from besgate import Client, Job
from besgate.hookspecs import Session
from besgate.model import KeyConflict, NotAuthorized, Role, UnknownJob, codec


def public(cls):
    return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"}


def test_it_has_the_clients_methods():
    """But for those about HTTP itself, and a plugin's route."""
    assert public(Client) - public(Session) == {"close", "request", "templates"}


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
    with pytest.raises(UnknownJob):
        getattr(bob, method)(job.id)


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
