"""What a worker can be asked to do. Arguments and results are plain values, sent as JSON."""

import contextlib
import errno
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Backend, BackendError, Deferred, Handle, Rejected, Report, Submission
from besgate.backend.drivers import open_backend
from besgate.model import FileInfo, FileList, Job, Node, Queue, files
from besgate.worker import files as job_files
from besgate.worker import home as homes
from besgate.worker import script
from besgate.worker.channel import Failure
from besgate.worker.files import Place, Upload, Version
from besgate.worker.home import Home, Traces
from besgate.worker.login import Login
from besgate.worker.places import draft_beside
from besgate.worker.staging.orders import Rules, StagingOrder
from besgate.worker.staging.tidying import tidy

log = logging.getLogger(__name__)


@frozen
class Setup:
    """All that a worker is told of the configuration, since its user can read it."""

    backends: Mapping[str, Mapping[str, Any]]
    site_mode: bool


@frozen(kw_only=True)
class Order:
    """An attempt to submit."""

    handle: Handle
    attempt: int
    job: Job
    options: Mapping[str, str]


@frozen
class Receipt:
    """Neither is set if the order was not tried."""

    native_id: str | None = None
    failure: Failure | None = None


@frozen(kw_only=True)
class Inquiry:
    """A look at what an attempt has left in its directory."""

    handle: Handle
    attempt: int
    take_claim: bool = False
    seal: bool = False
    postmortem: bool = False
    cancel: bool = False
    """Then cancel the job, and the claim's holder if that is another."""


@frozen(kw_only=True)
class Evidence:
    traces: Traces = Traces()
    postmortem: Report | None = None
    unreadable: str | None = None
    """Why the directory could not be looked at. The rest then means nothing."""
    not_cancelled: str | None = None


def render(backend: Backend[Any], order: Order) -> tuple[Submission, dict[Path, str]]:
    """What the backend is given for an order, and the files that must be in place by then."""
    home, login = order.handle.directory, Login.current()
    job = homes.with_plain_paths(str(home), order.job)
    submission = Submission(
        handle=order.handle,
        job_name=order.job.name,
        script=home / f"job.{order.attempt}.sh",
        environment=login.environment,
        options=order.options,
    )
    return submission, {
        **{home / name: text for name, text in backend.files(submission).items()},
        submission.script: script.job_script(
            job, str(home), order.attempt, backend.id_variable, login
        ),
        home / "program.sh": script.program_script(job, str(home), order.attempt),
    }


class Tasks:
    def __init__(self, setup: Setup, wake: Callable[[str], None]) -> None:
        self._site_mode = setup.site_mode
        self._backends = {
            name: open_backend(name, table, partial(wake, name))
            for name, table in setup.backends.items()
        }

    # In the service's worker. A user's polls too, for what the service's account cannot see.

    def poll(self, backend: str, handles: tuple[Handle, ...]) -> tuple[Report, ...]:
        driver = self._backends[backend]
        named = [handle for handle in handles if handle.native_id]
        unnamed = [handle for handle in handles if not handle.native_id]
        return (*(driver.poll(named) if named else ()), *(driver.find(unnamed) if unnamed else ()))

    def hides_jobs(self, backend: str) -> str | None:
        driver = self._backends[backend]
        if (by_user := driver.settings.poll_by_user) is not None:
            return "poll_by_user is set" if by_user else None
        return driver.hides_jobs()

    def diagnose(self, backend: str) -> tuple[str, ...]:
        return tuple(self._backends[backend].diagnose())

    def nodes(self, backend: str) -> tuple[Node, ...]:
        return tuple(attrs.evolve(n, backend=backend) for n in self._backends[backend].nodes())

    def queues(self, backend: str) -> tuple[Queue, ...]:
        return tuple(attrs.evolve(q, backend=backend) for q in self._backends[backend].queues())

    # In a user's worker.

    def submit(self, backend: str, orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
        driver = self._backends[backend]
        prepared = [_prepare(driver, order, self._site_mode) for order in orders]
        submissions = [member for member in prepared if isinstance(member, Submission)]
        tags = (submission.handle.tag for submission in submissions)
        answers = dict(zip(tags, driver.submit(submissions) if submissions else (), strict=True))
        return tuple(
            _receipt(answers[member.handle.tag] if isinstance(member, Submission) else member)
            for member in prepared
        )

    def inquire(self, backend: str, inquiries: tuple[Inquiry, ...]) -> tuple[Evidence, ...]:
        driver = self._backends[backend]
        findings = [_inquire(driver, inquiry, self._site_mode) for inquiry in inquiries]
        doomed = tuple(
            attrs.evolve(inquiry.handle, native_id=native_id)
            for inquiry, evidence in zip(inquiries, findings, strict=True)
            if inquiry.cancel
            for native_id in {inquiry.handle.native_id, evidence.traces.holder} - {None}
        )
        failures = self.cancel(backend, doomed)
        return tuple(
            attrs.evolve(evidence, not_cancelled=failures.get(inquiry.handle.tag))
            for inquiry, evidence in zip(inquiries, findings, strict=True)
        )

    def cancel(self, backend: str, handles: tuple[Handle, ...]) -> Mapping[str, str]:
        """What went wrong, by tag."""
        try:
            errors = self._backends[backend].cancel(handles) if handles else ()
        except Exception as error:
            errors = [Failure.of(error).error] * len(handles)
        return {handle.tag: str(e) for handle, e in zip(handles, errors, strict=True) if e}

    def stream_size(self, home: Path, path: Path) -> int:
        return _read_stream(home, path, 0, 0)[1]

    def read_stream(self, home: Path, path: Path, offset: int, limit: int) -> bytes:
        return _read_stream(home, path, offset, limit)[0]

    def list_files(self, place: Place) -> FileList:
        with job_files.in_words("list", place):
            return job_files.listing(place)

    def describe_file(self, place: Place) -> Version:
        with job_files.in_words("read", place):
            return job_files.describe(place)

    def read_file(self, place: Place, version: Version, offset: int, limit: int) -> bytes:
        with job_files.in_words("read", place):
            return job_files.read(place, version, offset, limit)

    def write(self, upload: Upload, offset: int, piece: bytes) -> None:
        with job_files.in_words("write", upload.place):
            job_files.write(upload, offset, piece, self._site_mode)

    def commit_upload(self, upload: Upload) -> FileInfo:
        with job_files.in_words("write", upload.place):
            return job_files.commit(upload)

    def discard_upload(self, upload: Upload) -> None:
        with job_files.in_words("remove", upload.place):
            draft_beside(upload.place.path, upload.token).unlink(missing_ok=True)

    def tidy(self, order: StagingOrder, ran: bool) -> None:
        with contextlib.suppress(OSError):
            tidy(order, ran=ran)

    def remove(self, directories: tuple[Path, ...]) -> None:
        for directory in directories:
            try:
                if self._site_mode:
                    homes.check_not_squatted(directory)
                homes.remove_tree(directory)
            except (OSError, RecursionError) as error:
                log.warning("%s has expired, but cannot be removed: %s", directory, error)

    # In a user's worker that does nothing else. Only it needs the plugins, which are slow to load.

    def stage_in(self, order: StagingOrder, rules: Rules) -> None:
        from besgate.worker.staging.passes import Pass

        Pass(order, rules).stage_in(self._site_mode)

    def stage_out(self, order: StagingOrder, rules: Rules) -> None:
        from besgate.worker.staging.passes import Pass

        Pass(order, rules).stage_out()


def _read_stream(home: Path, path: Path, offset: int, limit: int) -> tuple[bytes, int]:
    try:
        return Home(home).read_stream(path, offset, limit)
    except OSError as error:
        raise BackendError(f"cannot read {path}: {error.strerror}") from None


def _prepare(driver: Backend[Any], order: Order, site_mode: bool) -> Submission | BackendError:
    home = order.handle.directory
    try:
        submission, scripts = render(driver, order)
        homes.make_own_directories(home, order.job, site_mode)
        for path, text in scripts.items():
            files.replace_file(path, text, 0o700)
    except BackendError as error:
        return error
    except OSError as error:
        kind = Deferred if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ESTALE) else Rejected
        return kind(f"cannot prepare the job's directory: {error}")
    return submission


def _receipt(answer: str | BackendError | None) -> Receipt:
    if answer == "":
        answer = BackendError("the backend gave the job an empty id")
    return Receipt(failure=Failure.of(answer)) if isinstance(answer, Exception) else Receipt(answer)


def _inquire(driver: Backend[Any], inquiry: Inquiry, site_mode: bool) -> Evidence:
    home = Home(inquiry.handle.directory)
    try:
        if site_mode:
            homes.check_not_squatted(home.path)
        if inquiry.take_claim:
            home.take_claim(inquiry.attempt)
        traces = home.traces(inquiry.attempt)
        if inquiry.seal and traces.holder == inquiry.handle.native_id:
            home.seal()
    except OSError as error:
        return Evidence(unreadable=str(error))
    try:
        postmortem = driver.postmortem(inquiry.handle) if inquiry.postmortem else None
    except Exception:
        log.exception("the postmortem of %s failed, and is done without", home.path)
        postmortem = None
    return Evidence(traces=traces, postmortem=postmortem)
