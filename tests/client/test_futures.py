"""`Executor` and its futures, and the `Client` under threads."""

import asyncio
import contextlib
import re
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent import futures
from concurrent.futures import CancelledError, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from besgate import Client, Executor, State
from besgate.client import watcher
from besgate.model import (
    InvalidRequest,
    KeyConflict,
    NotAuthenticated,
    NotAuthorized,
    ServiceUnavailable,
    UnknownJob,
)
from support import eventually, sh
from support.servers import scripted
from support.service import serving
from support.tap import Tap

HELD = sh("true", hold=True)


def our_threads():
    names = [thread.name for thread in threading.enumerate()]
    return [name for name in names if name in ("besgate events", "besgate callbacks")]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    eventually(lambda: not our_threads(), 10)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Not the shared one, whose lists these thousands of jobs would swamp."""
    with serving(tmp_path_factory.mktemp("futures"), {}) as service:
        yield service


@pytest.fixture
def executor(service):
    yield (executor := Executor(service.client))
    executor.shutdown(cancel_futures=True)


@pytest.fixture
def tap(service):
    with contextlib.closing(Tap(service.port)) as tap:
        yield tap


def test_wait_and_as_completed(executor, gate):
    slow, quick = executor.submit(gate.job()), executor.submit(sh("exit 3"))
    assert isinstance(slow, futures.Future)
    assert futures.wait([slow, quick], 60, futures.FIRST_COMPLETED) == ({quick}, {slow})
    assert quick.result() == executor.client.get(quick.id)
    assert quick.result().exit_code == 3
    eventually(slow.running)
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    gate.open()
    assert list(futures.as_completed([slow, quick], 60)) == [quick, slow]
    assert (slow.result().outcome, slow.running()) == ("succeeded", False)


def test_the_block_waits_for_jobs_and_for_what_their_callbacks_submit(service):
    later = []
    with Executor(service.client) as executor:
        first = executor.submit(HELD)
        first.add_done_callback(lambda _: later.append(executor.submit(sh("exit 4"))))
        service.client.release(first.id)
    assert later[0].result(0).exit_code == 4
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(HELD)


def test_thousands_of_futures_share_one_stream_and_one_thread(service, tap):
    executor = Executor(Client(tap.url, service.token))
    assert our_threads() == []
    singles = [executor.submit(HELD) for _ in range(10)]
    sweep = executor.submit(sh("true", hold=True, sweep={"i": "1..2000"}))
    members = executor.attach_all(sweep.member_ids)
    assert [member.id for member in members] == list(range(sweep.id + 1, sweep.id + 2001))
    assert our_threads() == ["besgate events"]

    service.client.release(members[7].id)
    assert members[7].result(60).outcome == "succeeded"
    assert not sweep.done()
    service.client.control("cancel", [future.id for future in (sweep, *singles)])
    assert not futures.wait([sweep, *singles, *members], 60).not_done
    assert [member.result().id for member in members] == list(sweep.member_ids)

    cursor, stream = (request for request in tap.requests if request.startswith("GET /events"))
    assert ("wait=0.000" in cursor, "members=true" in stream) == (True, True)
    assert len(tap.requests) < 60
    executor.client.close()
    eventually(lambda: not tap.open_connections, 10)


def test_a_job_is_read_only_when_it_has_ended(service, tap, gate):
    with Executor(Client(tap.url, service.token, timeout=1)) as executor:
        future = executor.submit(gate.job())
        eventually(lambda: sum("/events" in request for request in tap.requests) > 3)
        assert {request for request in tap.requests if "/events" not in request} == {"POST /jobs"}
        gate.open()
    assert f"GET /jobs/{future.id}" in tap.requests


@pytest.mark.parametrize("stream", ["not yet open", "open", "closed meanwhile"])
def test_an_ending_before_the_reply_to_submit_is_not_missed(service, stream):
    class LateClient(Client):
        def submit(self, job, key=None):
            submitted = super().submit(job, key=key)
            witness = None if stream == "not yet open" else executor.attach(submitted.id)
            self.release(submitted.id)
            witness.result(60) if witness else self.wait(submitted.id, 60)
            return submitted

    executor = Executor(LateClient(service.url, service.token))
    if stream == "open":
        executor.attach(service.client.submit(HELD).id)
    assert executor.submit(HELD).result(10).outcome == "succeeded"
    executor.shutdown(cancel_futures=True)


def test_threads_share_an_executor_and_a_client_that_is_closed_under_them(service):
    executor = Executor(client := service.client_for(service.token))

    def work(number):
        future = executor.submit(sh("true", hold=True, name=str(number)))
        client.close()
        client.cancel(future.id)
        return future.result(60).name, client.get(future.id).name

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(80))) == [(str(n), str(n)) for n in range(80)]


def test_forked_processes_get_their_own_replies(service):
    program = """if True:
        import besgate, multiprocessing
        executor = besgate.Executor()
        held = executor.submit(besgate.Job("true", hold=True))
        def work(name):
            future = executor.submit(besgate.Job("true", name=name, hold=True))
            executor.client.cancel(future.id)
            return future.result(20).name
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(*pool.map(work, "abcdefghi", 1), sep="")
        executor.client.cancel(held.id)
        print(held.result(20).outcome)
    """
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, env=service.client_environment, timeout=60)
    assert printed.split() == [b"abcdefghi", b"cancelled"]


def test_a_submission_whose_reply_is_lost_can_be_found_by_its_key(service, tap, executor):
    client = Client(tap.url, service.token, timeout=0.2, patience=0)
    tap.flowing.clear()
    with pytest.raises(ServiceUnavailable, match="may have been accepted") as raised:
        client.submit(sh("true", hold=True, name="unanswered"))
    (key,) = re.findall(r"key '(\w+)'", str(raised.value))
    found = eventually(lambda: list(service.client.jobs({"idempotency_key": key})))
    assert [(job.id, job.name) for job in found] == [(executor.attach(key=key).id, "unanswered")]


def test_output_that_is_cut_off_goes_on_from_there():
    def two_bytes(request):
        rest = b"abcde"[int(request.path.partition("offset=")[2]) :]
        request.reply(rest[:2], announced=len(rest))

    with scripted() as server:
        server.answers["/api/v1/jobs/1/output/stdout"] = two_bytes
        assert Client(server.url, "token").output(1) == b"abcde"


def test_close_closes_the_connection_of_every_thread(service, tap):
    client, barrier = Client(tap.url, service.token), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (barrier.wait(60), client.info()), range(4)))
        assert len(tap.open_connections) == 4
        client.close()
        eventually(lambda: not tap.open_connections, 10)


def test_attach_by_id_and_by_ones_own_key(service, executor):
    key = "fit 7+é&"
    other = Executor(service.client_for(service.add_user("keyholder")))
    theirs = other.submit(sh("exit 1"), key=key)
    with pytest.raises(UnknownJob, match="no job with the key 'fit 7"):
        executor.attach(key=key)  # though an administrator sees that job
    ours = executor.submit(sh("exit 2"), key=key)
    assert (executor.attach(key=key).id, other.attach(key=key).id) == (ours.id, theirs.id)
    assert executor.attach(theirs.id).result(60) == theirs.result(60)
    assert executor.submit(sh("exit 2"), key=key).result(60) == ours.result(60)
    assert executor.attach(ours.id).done()
    with pytest.raises(UnknownJob):
        other.attach_all([theirs.id, ours.id])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e: e.attach(), TypeError, "id or a key"),
        (lambda e: e.attach(1, key="k"), TypeError, "id or a key"),
        (lambda e: e.attach("my-key"), TypeError, "is an int, not 'my-key'"),
        (lambda e: e.client.wait("7"), TypeError, "is an int, not '7'"),
        (lambda e: e.client.files(e.submit(HELD)), TypeError, "is an int, not <JobFuture"),
        (lambda e: e.attach(10**9), UnknownJob, "no job 1000000000"),
        (lambda e: e.attach(key=""), InvalidRequest, "IdempotencyKey .* empty"),
        (lambda e: e.submit(print), TypeError, "expected a Job"),
        (lambda e: [e.submit(sh(s, hold=True), key="k") for s in "ab"], KeyConflict, "another"),
        (lambda e: Executor(e.client.url), TypeError, "expected a Client"),
    ],
)
def test_mistakes_are_raised_at_once(executor, call, error, words):
    with pytest.raises(error, match=words):
        call(executor)


def test_cancel(executor, gate):
    future, called = executor.submit(gate.job()), []
    witness = executor.attach(future.id)
    future.add_done_callback(called.append)
    eventually(future.running)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(futures.wait, [future], 60)
        assert (future.cancel(), future.cancel(), future.cancelled()) == (True, True, True)
        assert waiting.result().done == {future}
    assert list(futures.as_completed([future], 0)) == [future]
    with pytest.raises(CancelledError):
        future.result()
    assert witness.result(60).state is State.CANCELLED  # not its own cancel, and so a result
    assert eventually(lambda: called) == [future]


def test_cancel_when_the_stream_is_quicker_than_the_reply(service):
    class LateClient(Client):
        def cancel(self, job_id):
            super().cancel(job_id)
            futures.wait([future], 60)

    future = Executor(LateClient(service.url, service.token)).submit(HELD)
    assert (future.cancel(), future.cancelled()) == (True, True)


def test_a_cancel_that_is_too_late_keeps_the_result(service, tap):
    class LateClient(Client):
        def cancel(self, job_id):
            return service.client.cancel(job_id)

    future = Executor(LateClient(tap.url, service.token)).submit(HELD)
    tap.flowing.clear()
    service.client.wait(service.client.release(future.id).id, 60)
    assert (future.cancel(), future.done()) == (False, False)
    tap.flowing.set()
    assert future.result(60).outcome == "succeeded"


def test_a_refused_cancel_raises_and_changes_nothing(service):
    token = service.client.create_token(read_only=True)
    executor = Executor(service.client_for(token.secret))
    future = executor.attach(service.client.submit(HELD).id)
    for cancel in (future.cancel, lambda: executor.shutdown(cancel_futures=True)):
        with pytest.raises(NotAuthorized, match="read-only"):
            cancel()
    service.client.cancel(future.id)
    assert future.result(60).state is State.CANCELLED


def test_shutdown_cancels_all_in_one_request(service, tap):
    executor = Executor(Client(tap.url, service.token))
    pending = executor.attach_all(result.id for result in service.client.submit_all([HELD] * 20))
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in pending)
    assert {service.client.get(future.id).state for future in pending} == {State.CANCELLED}
    assert [request for request in tap.requests if "cancel" in request] == ["POST /bulk/cancel"]


def test_asyncio(executor):
    async def main():
        ended = await asyncio.gather(*(executor.submit(sh(f"exit {n}")) for n in range(2)))
        assert [job.exit_code for job in ended] == [0, 1]
        assert (await asyncio.wrap_future(executor.submit(sh("exit 2")))).exit_code == 2

        kept, dropped = executor.submit(HELD), executor.submit(HELD)
        for waited in (asyncio.shield(kept), dropped):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waited, 0.05)
        assert (kept.done(), dropped.cancelled()) == (False, True)
        assert (await executor.attach(dropped.id)).state is State.CANCELLED
        with pytest.raises(asyncio.CancelledError):
            await dropped
        executor.client.release(kept.id)
        assert (await kept).outcome == "succeeded"

    asyncio.run(main())


def test_the_event_loop_runs_while_a_cancel_is_on_its_way(service, tap):
    async def main():
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0)
        tap.flowing.clear()
        task.cancel()
        await asyncio.to_thread(service.client.wait, future.id, 60)
        assert not task.done()
        tap.flowing.set()
        await asyncio.wait([task])
        assert task.cancelled()

    future = Executor(Client(tap.url, service.token, timeout=10, patience=0)).submit(HELD)
    asyncio.run(main())
    assert future.cancelled()


def test_callbacks_may_block_and_raise(executor, caplog):
    first, second, ran = executor.submit(HELD), executor.submit(HELD), []
    first.add_done_callback(lambda _: sys.exit("enough"))
    first.add_done_callback(lambda _: executor.shutdown())
    first.add_done_callback(lambda _: ran.append(second.result(60).id))
    first.add_done_callback(lambda future: ran.append(future.id))
    for future in (first, second):
        executor.client.cancel(future.id)
        future.result(60)
    executor.shutdown()
    assert ran == [second.id, first.id]
    assert all(words in caplog.text for words in ("SystemExit: enough", "its own executor"))


def test_a_job_that_is_gone_fails_only_its_own_future(service, tap):
    executor = Executor(Client(tap.url, service.token))
    soon = datetime.now(UTC) + timedelta(seconds=1)
    purged, kept = executor.submit(HELD), executor.submit(HELD)
    expired = executor.submit(sh("true", hold=True, termination_time=soon))
    tap.flowing.clear()
    service.client.wait(service.client.cancel(purged.id).id, 60)
    service.client.purge(purged.id)
    eventually(lambda: expired.id not in (job.id for job in service.client.jobs()))
    tap.flowing.set()
    assert [type(future.exception(60)) for future in (purged, expired)] == [UnknownJob] * 2
    assert kept.cancel()
    executor.shutdown()


def test_a_revoked_token_fails_the_futures(service):
    token = service.client.create_token()
    future = Executor(service.client_for(token.secret, timeout=1)).submit(HELD)
    service.client.revoke_token(token.id)
    assert isinstance(future.exception(60), NotAuthenticated)


def test_what_is_not_a_stream_of_events_is_not_read_for_ever():
    with scripted() as server:
        server.answers["/api/v1/events"] = b"<html>\n\nWelcome, guest\xff\n\n</html>"
        with pytest.raises(ServiceUnavailable, match="does not send events"):
            Executor(Client(server.url, "token")).attach(1)


def test_across_a_crash(start_service, gate, monkeypatch):
    service = start_service({"backends.local": {}, "jobs.disabled_terms": ["ActivityId"]})
    patient = Executor(service.client)
    impatient = Executor(service.client_for(service.token, patience=0.2))
    running, forgotten = patient.submit(gate.job()), patient.submit(HELD)
    given_up = impatient.attach_all([running.id, forgotten.id])
    gate.wait_for_start()
    service.kill()
    gate.open()
    assert [type(future.exception(60)) for future in given_up] == [ServiceUnavailable] * 2

    # As if the client had slept until the service had removed a job, and then its events.
    with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as store, store:
        store.execute("DELETE FROM jobs WHERE id = ?", [forgotten.id])
    service.start()
    assert (running.result(60).outcome, gate.starts) == ("succeeded", 1)
    assert impatient.attach(running.id).result(60) == running.result()
    monkeypatch.setattr(watcher, "_LONG_SLEEP", 0)
    service.client.submit(HELD)
    assert isinstance(forgotten.exception(60), UnknownJob)


@pytest.mark.parametrize(
    ("ending", "code", "is_cancelled"),
    [
        ("print(future.id, flush=True)", 0, False),
        ("with executor: print(future.id, flush=True); future.result()", -signal.SIGINT, False),
        ("with executor: print(future.id, flush=True)", -signal.SIGINT, False),
        ("asyncio.run(main())", -signal.SIGINT, True),
    ],
    ids=["exit", "in result", "at the block's end", "in asyncio"],
)
def test_exit_and_ctrl_c_are_prompt(service, ending, code, is_cancelled):
    program = f"""if True:
        import asyncio, besgate, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor = besgate.Executor()
        future, quick = (executor.submit(besgate.Job("true", hold=True)) for _ in range(2))
        executor.client.cancel(quick.id)
        quick.result()  # so the stream is open
        async def main():
            print(future.id, flush=True)
            await future
        {ending}
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=service.client_environment, **pipes) as process:
        job_id = int(process.stdout.readline())
        if code:
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=8)[1]  # a quiet stream speaks only after 15 s
    assert process.returncode == code
    assert errors.endswith("KeyboardInterrupt\n") if code else errors == ""
    assert service.client.get(job_id).cancel_requested == is_cancelled
