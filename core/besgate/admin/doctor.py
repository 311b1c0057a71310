"""`besgate doctor`: try a site's set-up step by step, and say how to mend what fails."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

import attrs
import click
from attrs import frozen

from besgate.admin.certificates import certificate_faults
from besgate.admin.state import check_job_root
from besgate.backend import Backend, BackendError, Forwarder, Handle, Report
from besgate.builtin.revocation import honour_lists
from besgate.cli.output import plain
from besgate.config import Config, check_files
from besgate.http.tls import Tls
from besgate.jobdir.orders import Order
from besgate.model import BesgateError, Job, Node, Phase, Resources, codec, own_files
from besgate.process.login import Login
from besgate.process.pool import Workers, open_workers
from besgate.service.submit.admission import Admission
from besgate.store import Inventory
from besgate.store.attempts import new_tag
from besgate.worker import control, directories, inspect, submit
from besgate.worker.inspect import Inspection, InspectionResult

_PROBE = Job("true", name="besgate-doctor", resources=Resources(wall_time=120))
_LEAST_CALL_SECONDS = 10  # a busy scheduler must not pass for one that is down
_SHARING = (
    "shared accounts: jobs on one account, such as those of a portal's users, of guests, or "
    "forwarded with one credential, can read and change each other's files unless sandboxed"
)


@frozen
class Finding:
    subject: str
    passed: bool
    detail: str


def report(config: Config, patience: float, account: str) -> int:
    """Print the findings, and return the exit code."""

    async def run() -> bool:
        healthy = True
        async for finding in _examine(_hurried(config, patience), patience, account):
            mark = "ok" if finding.passed else "FAILED"
            click.echo(plain(f"{mark:8}{finding.subject}: {finding.detail}"))
            healthy &= finding.passed
        click.echo(f"{'warning':8}{_SHARING}")
        return healthy

    return 0 if asyncio.run(run()) else 1


def _hurried(config: Config, patience: float) -> Config:
    """With no call to a scheduler taking longer than the test job may."""
    limit = max(patience, _LEAST_CALL_SECONDS)
    backends = {
        name: {**table, "timeout": min(limit, config.open_backend(name).settings.timeout)}
        for name, table in config.backends.items()
    }
    return attrs.evolve(config, backends=backends)


async def _examine(config: Config, patience: float, account: str) -> AsyncIterator[Finding]:
    try:
        check_files(config)
    except BesgateError as error:
        yield Finding("files", False, str(error))
    if config.server.certificate:
        try:
            Tls(config.server, config.site_mode, honour_lists)
            faults = "; ".join(certificate_faults(config.server))
            yield Finding("TLS", not faults, faults or "the certificate is valid, and has its key")
        except BesgateError as error:
            yield Finding("TLS", False, str(error))
    workers = open_workers(config)
    try:
        yield (place := await _examine_place(config, workers, account))
        for name in config.backends if place.passed else ():
            examination = _Examination(config, workers, await workers.login(account), name)
            async for finding in examination.findings(patience):
                yield finding
                if not finding.passed:
                    break  # each step needs the one before
    finally:
        await workers.close()


async def _examine_place(config: Config, workers: Workers, account: str) -> Finding:
    try:
        login = await workers.login(account)
        root = config.job_root(login.user, login.home)
        await workers.user(account).call(directories.remove_directories, {})
    except BackendError as error:
        return Finding("account", False, f"{error}. Name an ordinary user with --account")
    if config.site_mode:
        return Finding("account", True, f"{account} gets a worker, and has its jobs in {root}")
    try:
        own_files.make_private(config.state)
        check_job_root(root)
    except BesgateError as error:
        return Finding("job directory", False, f"{error}. Create it, or set `jobs.directory`")
    return Finding("job directory", True, f"{root} is writable")


class _Examination:
    """Of one backend, by the steps that the engine takes."""

    def __init__(self, config: Config, workers: Workers, login: Login, name: str) -> None:
        self._config, self._login, self._name = config, login, name
        self._forwards = isinstance(config.open_backend(name), Forwarder)
        self._service = workers.of_backend(name)
        self._user = self._service if self._forwards else workers.user(login.user)
        self._root = config.job_root(login.user, login.home)
        self._hidden: str | None = None

    async def findings(self, patience: float) -> AsyncIterator[Finding]:
        name, at_a_site = self._name, self._config.site_mode
        try:
            problems = await self._user.call(Backend.diagnose, name)
            yield Finding(
                f"{name}: installation", not problems, "; ".join(problems) or "all is there"
            )
            nodes = await self._service.call(control.nodes, name)
            hidden = await self._service.call(control.hides_jobs, name) if at_a_site else None
        except BackendError as error:
            mend = (
                "Check that it runs, and that this account and the backend's `environment` reach it"
            )
            yield Finding(f"{name}: scheduler", False, f"{error}. {mend}")
            return
        online = sum(node.online for node in nodes)
        yield Finding(f"{name}: scheduler", True, f"it answers, with {online} nodes online")
        if self._forwards:
            return  # a test job would be the far side's to pay for
        self._hidden = hidden
        try:
            passed, detail = await self._probe(nodes, patience)
        except (BackendError, BesgateError) as error:
            mend = ". If jobs need a queue or an account here, set `default_queue` or `options`"
            has_advice = "jobs.directory" in str(error)
            passed, detail = False, f"{error}{'' if has_advice else mend}"
        yield Finding(f"{name}: test job", passed, detail)
        if at_a_site:
            how = f"user by user, as {self._hidden}" if self._hidden else "for all users at once"
            yield Finding(f"{name}: polling", True, f"it is polled {how}")

    async def _probe(self, nodes: Sequence[Node], patience: float) -> tuple[bool, str]:
        name, tag = self._name, new_tag()
        # Past the admission filters, which may allow only templates, to what the scheduler gets.
        admission = Admission(
            self._config, self._config.open_hooks(), lambda _: Inventory(tuple(nodes))
        )
        job, translation = admission.place(attrs.evolve(_PROBE, backend=name))
        # A root of its own, as a mark in the real one would hide that it is not mounted.
        home = self._root / f"doctor-{tag}/job"
        order = Order(tag, self._login.user, str(home), 1, codec.dump(job), translation.options)
        handle = order.handle
        try:
            await self._user.call(directories.mark_root, name, home.parent, None, ())
            (receipt,) = await self._user.call(submit.submit, name, (order,))
            if receipt.failure:
                raise receipt.failure.error
            handle = attrs.evolve(handle, native_id=receipt.native_id)
            if self._config.site_mode and not self._hidden:
                await self._compare_views(handle)
            return self._judge(*await self._await_end(handle, patience))
        finally:
            with contextlib.suppress(BackendError):
                await self._user.call(control.cancel, name, (handle,) if handle.native_id else ())
                await self._user.call(directories.remove_directories, {str(home.parent): True})

    async def _compare_views(self, handle: Handle) -> None:
        # The user looks before and after, as the job may show late or end meanwhile.
        lookers = (self._user, self._service, self._user)
        seen = [bool(await worker.call(control.poll, self._name, (handle,))) for worker in lookers]
        if seen == [True, False, True]:
            self._hidden = "the service's account did not see the test job"

    async def _await_end(
        self, handle: Handle, patience: float
    ) -> tuple[InspectionResult, Report | None]:
        settings = self._config.open_backend(self._name).settings
        deadline = time.monotonic() + patience
        while True:
            await asyncio.sleep(settings.min_poll_interval)
            report = next(iter(await self._user.call(control.poll, self._name, (handle,))), None)
            inspection = Inspection(handle=handle, attempt=1)
            (evidence,) = await self._user.call(inspect.inspect_attempts, self._name, (inspection,))
            if report and report.phase is Phase.DONE:
                deadline = min(deadline, time.monotonic() + settings.grace)
            if evidence.files.exit or time.monotonic() > deadline:
                return evidence, report

    def _judge(self, evidence: InspectionResult, report: Report | None) -> tuple[bool, str]:
        traces, said = evidence.files, f" ({report.reason})" if report and report.reason else ""
        if traces.exit and traces.exit.status == 0:
            return True, "it ran, so a node sees the job directory"
        if traces.exit:
            cause = traces.obstacle or f"status {traces.exit.status}"
            return (
                False,
                f"it failed: {cause}. Check the login profile and the backend's `prologue`",
            )
        if traces.holder or (report and report.phase is not Phase.DONE):
            return (
                False,
                f"it has not finished yet{said}. Raise --timeout, or set a free `default_queue`",
            )
        return False, (
            f"it left no trace in {self._root}{said}. Set `jobs.directory` to a place that the "
            "nodes see, and can write to, at the same path"
        )
