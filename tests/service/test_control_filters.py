"""A destructive command hits only what was meant."""

import json
import os
import subprocess

import pytest

from besgate.model import Action, NotAuthorized, WrongState
from store.test_search import ADMIN, ALICE, ask, new_job, queries_over
from support import sh
from support.service import BESGATE
from support.soap import FILTER_NAMESPACES


def held(client, label):
    return client.submit(sh("true", hold=True, labels={label: "1"})).id


def cancelled(client, *ids):
    return [job.id for job in map(client.get, ids) if job.cancel_requested or job.state.ended]


def test_one_id_never_selects_two_jobs_and_control_takes_only_ours(new_place):
    owners_and_ids = ("bob", "2"), ("bob", "77"), ("alice", "2"), ("alice", "77")
    jobs = [new_job(owner=o, native_id=n, state="Pending") for o, n in owners_and_ids]
    with queries_over(new_place(), jobs) as (queries, _, _):

        def listed_and_hit(value, caller):
            query = ask(queries, ("ActivityId", value), caller=caller)
            return queries.ids(query), queries.targets(query, caller, Action.CANCEL, False)

        assert listed_and_hit("2", ADMIN) == ([2], [2])
        assert listed_and_hit("77", ADMIN) == ([4], [])
        assert listed_and_hit("2", ALICE) == ([3], [])


def test_an_administrator_reaches_other_users_only_by_asking(service, soap):
    admin, user = service.client, service.client_for(service.add_user("bystander"))
    mine, theirs, where = held(admin, "whose"), held(user, "whose"), {"label": "whose"}

    def hit(terms, **options):
        return [result.id for result in admin.control("cancel", terms, dry_run=True, **options)]

    def hit_by_soap(more):
        terms = f"<AdvancedFilter xmlns='{FILTER_NAMESPACES[0]}'><own:Label>whose</own:Label>"
        reply = soap.control("cancel", more=f"{terms}</AdvancedFilter>{more}")
        return list(map(int, reply.texts("//own:Id")))

    dry_run, all_users = "<own:DryRun>true</own:DryRun>", "<own:AllUsers>1</own:AllUsers>"
    assert hit(where) == hit(where | {"activity_id_range": "1.."}) == hit_by_soap(dry_run) == [mine]
    assert hit(where, all_users=True) == hit_by_soap(all_users + dry_run) == [mine, theirs]
    assert hit({"owner": "bystander"}) == hit({"activity_id": str(theirs)}) == [theirs]
    with pytest.raises(NotAuthorized, match="only an administrator"):
        user.control("cancel", where, all_users=True)
    assert cancelled(admin, mine, theirs) == []

    assert service.cli("cancel", "--label", "whose").returncode == 0
    assert cancelled(admin, mine, theirs) == [mine]
    assert service.cli("cancel", "--label", "whose", "--all-users").returncode == 0
    assert cancelled(admin, theirs) == [theirs]


def test_a_dry_run_shows_the_jobs_and_leaves_them(service):
    ended, waiting = service.run(sh("true", labels={"dry": "1"})).id, held(service.client, "dry")
    shown = service.cli("purge", "--label", "dry", "--dry-run").stdout.splitlines()
    assert shown == [f"job {ended} of admin: Finished", "purge: would be done for 1 job"]
    results = service.client.control("purge", [ended, waiting], dry_run=True)
    assert [r.error and type(r.error.exception) for r in results] == [None, WrongState]
    (result,) = json.loads(service.cli("cancel", waiting, "--dry-run", "--json").stdout)
    assert (result["id"], cancelled(service.client, ended, waiting)) == (waiting, [ended])
    service.client.cancel(waiting)


@pytest.mark.parametrize("answer", ["y", "n"])
def test_a_terminal_is_asked_and_only_what_it_was_shown_is_hit(service, answer):
    client, label = service.client, f"asked-{answer}"
    shown, moved_on = held(client, label), held(client, label)
    keyboard, terminal = os.openpty()
    with subprocess.Popen(
        [*BESGATE, "cancel", "--label", label, "--substate", "Held"],
        env=service.client_environment,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    ) as command:
        os.close(terminal)
        screen = b""
        while b"cancel 2 jobs? [y/N]" not in screen:
            screen += os.read(keyboard, 1000)
        later = held(client, label)
        client.wait(client.release(moved_on).id, 60)
        os.write(keyboard, f"{answer}\n".encode())
        assert command.wait(60) == (answer == "n")
    os.close(keyboard)
    assert f"job {shown} of admin: Pending (Held)" in screen.decode()
    assert cancelled(client, shown, later) == [shown] * (answer == "y")
    client.control("cancel", [shown, later])
