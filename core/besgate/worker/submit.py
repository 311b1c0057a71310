"""Writing a job's scripts into its directory, and handing it to the scheduler."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Accepted, Backend, BackendError, Rejected, Submission
from besgate.backend.attempts import index_in
from besgate.jobdir import inputs, job_script, leftovers, no_shared_files, roots, shell
from besgate.jobdir.orders import Order, Setting
from besgate.jobdir.program_script import Run, program_script
from besgate.model import Job, own_files, paths
from besgate.process.channel import Failure
from besgate.process.login import Login

_Orders = Mapping[int, Order]
_Jobs = Mapping[int, Job]
"""By index, which is 1 for a single job. An order that could not be prepared has no job."""
_have_links: set[int] = set()
"""The devices that are known to have symbolic links."""


@frozen
class Receipt:
    """What became of an order. With neither an id nor a failure, it was not tried."""

    native_id: str | None = None
    failure: Failure | None = None
    offered: bool = True
    """Whether the scheduler was asked. If not, the failure is this job's own."""
    warnings: tuple[str, ...] = ()


def render(
    backend: Backend[Any], orders: _Orders, jobs: _Jobs, login: Login
) -> tuple[Submission, dict[Path, str], Setting]:
    """What the backend is given for one job or one array, and the scripts that it needs."""
    first, job = orders[min(jobs)], jobs[min(jobs)]
    if is_array := index_in(first.tag) is not None:
        submission = _array(orders, jobs, login)
        ids = backend.array_member_id, backend.array_index
    else:
        submission = _showing(_submission(first, job, login), first, job)
        ids = job_script.own_id(backend.id_variable), "1"
    directory, members = submission.handle.directory, {n: orders[n] for n in jobs}
    if backend.courier:
        every = submission.indices or range(1, (submission.array_size or 1) + 1)
        homes = tuple(Path(orders[n].jobdir) if n in jobs else directory for n in every)
        submission = attrs.evolve(submission, homes=homes, inputs=no_shared_files.INPUTS)
        files = {} if is_array else _files_for_node(first, job, login)
        setting = Setting(login, *ids)
        script = no_shared_files.script(job, backend.courier, members, setting)
    else:
        inheritance = backend.inheritance(submission) if submission.surroundings else None
        kept, group = f"{first.variables_directory}/{shell.FILE}", submission.group
        setting = Setting(login, *ids, backend.job_lines(submission), inheritance, kept, group)
        files, shared = {}, None
        if is_array and job.script and all(each.script == job.script for each in jobs.values()):
            files[shared := directory / "script"] = job.script
        programs = [program_script(Run(orders[n], jobs[n], setting, shared)) for n in jobs]
        files[file := directory / ("programs" if is_array else "program.sh")] = "".join(programs)
        files |= _secrets(first.variables_directory, job)
        script = job_script.script(job, members, programs, file, setting)
    theirs = {directory / name: text for name, text in backend.submit_files(submission).items()}
    return submission, {**theirs, submission.script: script, **files}, setting


def submit(backend: Backend[Any], orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
    """A member that cannot be prepared leaves a gap, where its array's script does nothing."""
    members = {index: order for order in orders if (index := index_in(order.tag)) is not None}
    login, receipts = Login.current(), dict[str, Receipt]()
    offers: list[tuple[Submission, _Orders]] = []
    for unit in [members] if members else [{1: order} for order in orders]:
        jobs: dict[int, Job] = {}
        for index, order in unit.items():
            try:
                if not (first := jobs.get(next(iter(unit)))) and order.is_partial:
                    order = order._replace(job={**orders[0].job, **order.job})
                jobs[index] = _prepare(backend, order, order.load_job(first), login)
            except BackendError as error:
                receipts[order.tag] = unoffered(error)
        try:
            if prepared := {index: unit[index] for index in jobs}:
                offers.append((_write_scripts(backend, unit, jobs, login), prepared))
        except BackendError as error:
            receipts |= dict.fromkeys((order.tag for order in unit.values()), unoffered(error))
    answers = backend.submit([submission for submission, _ in offers]) if offers else ()
    for (_, offered), whole in zip(offers, map(receipt, answers), strict=True):
        for place, (index, order) in enumerate(offered.items()):
            own = whole
            if members and whole.native_id:
                told = () if place and order.in_sweep else whole.warnings  # a sweep is told once
                own = Receipt(backend.member_id(whole.native_id, index), warnings=told)
            receipts[order.tag] = own
    return tuple(receipts[order.tag] for order in orders)


def _array(orders: _Orders, jobs: _Jobs, login: Login) -> Submission:
    first, job = orders[min(jobs)], jobs[min(jobs)]
    array = _submission(first, job, login)
    if len({(each.name, each.script is None) for each in jobs.values()}) == 1:
        array = attrs.evolve(array, first_job=_showing(array, first, job).job)
    if not first.has_own_index:
        return attrs.evolve(array, array_size=max(*orders, 2))
    if len({_places(orders[index], each) for index, each in jobs.items()}) == 1:
        array = _showing(array, first, job)
    indices = tuple(sorted(jobs))
    return attrs.evolve(array, array_size=len(jobs), indices=indices, throttle=first.throttle)


def _places(order: Order, job: Job) -> tuple[object, ...]:
    job = paths.with_plain_paths(order.jobdir, job)
    return paths.working_directory(order.jobdir, job), job.stdout, job.stderr, job.name


def _submission(order: Order, job: Job, login: Login) -> Submission:
    return Submission(
        handle=(handle := order.handle).submitted,
        job_name=job.name,
        script=job_script.script_of(handle, order.attempt),
        environment=login.environment,
        options=order.options,
        surroundings=job.surroundings,
        group=shell.other_group(job.surroundings.group) if job.surroundings else None,
    )


def _showing(submission: Submission, order: Order, job: Job) -> Submission:
    """With what the scheduler may be told of the job, for those who ask it."""
    job = paths.with_plain_paths(order.jobdir, job).without_secret_fields()
    return attrs.evolve(
        submission,
        job=job,
        first_job=job,
        working_directory=Path(paths.working_directory(order.jobdir, job)),
        is_first_run=order.attempt == 1 or not Path(order.jobdir, "streams").exists(),
    )


def _secrets(jobdir: str, job: Job) -> dict[Path, str]:
    text = shell.secrets_file(job)
    return {Path(jobdir, shell.SECRETS): text} if text else {}


def _files_for_node(order: Order, job: Job, login: Login) -> dict[Path, str]:
    """The files for a node that gets only a copy of the directory."""
    alone = order._replace(jobdir=no_shared_files.NODE_COPY, tag="", in_sweep=False)
    texts = no_shared_files.files(job, program_script(Run(alone, job, Setting(login))))
    texts |= {f"tag.{order.attempt}": order.tag}
    return {Path(order.jobdir, n): text for n, text in texts.items()} | _secrets(order.jobdir, job)


def _write_scripts(backend: Backend[Any], orders: _Orders, jobs: _Jobs, login: Login) -> Submission:
    with roots.preparing(Path(orders[min(jobs)].jobdir)):
        submission, scripts, setting = render(backend, orders, jobs, login)
        directory = submission.handle.directory
        if submission.array_size:
            roots.make_own(directory)
            if backend.courier:
                no_shared_files.make_inputs(directory)  # for the gaps
        _check_links(directory)
        _write(scripts)
        if setting.inheritance:
            text = shell.variables_file(setting.inheritance, login.environment["PATH"])
            own_files.replace_file(Path(setting.variables), text)
        for name in backend.submit_files(submission):
            if submission.handle.tag not in name:  # or else it is known to be ours
                leftovers.note_copies(directory, directory / name)
    return submission


def _write(texts: Mapping[Path, str]) -> None:
    for path, text in texts.items():
        own_files.replace_file(path, text, 0o700)


def _check_links(directory: Path) -> None:
    """A claim is a symbolic link, so without those the job could only be lost."""
    if (device := directory.stat().st_dev) in _have_links:
        return
    try:
        (probe := directory / f".link.{os.urandom(4).hex()}").symlink_to(".")
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise Rejected(
            f"the file system of {directory} has no symbolic links, which a job's own directory "
            "needs; set jobs.directory to a place that has them"
        ) from None
    probe.unlink()
    _have_links.add(device)


def _prepare(backend: Backend[Any], order: Order, job: Job, login: Login) -> Job:
    """Make the job's directories, and put its inputs in them."""
    if not job.has_program:
        raise Rejected("this run never started, and a restore has lost the job's description")
    is_member, needs_jobdir = index_in(order.tag) is not None, job.substitutions or job.file_systems
    if is_member and order.in_sweep and not (needs_jobdir or backend.courier):
        return job  # on a network file system, a directory for each would take longer than all else
    with roots.preparing(jobdir := Path(order.jobdir)):
        roots.make_own(*paths.own_directories(jobdir, job))
        shares_uploads = order.in_sweep and job.await_uploads and backend.courier
        # Once it has run, a later attempt goes on with the files that it has left.
        if (shares_uploads or job.substitutions) and not (jobdir / "streams").exists():
            if shares_uploads:
                inputs.share_uploads(jobdir, job)
            inputs.substitute(jobdir, job)
        if backend.courier:
            no_shared_files.prepare(jobdir, job)
            _write(_files_for_node(order, job, login) if is_member else {})
    return job


def unoffered(error: BackendError) -> Receipt:
    return Receipt(failure=Failure.of(error), offered=False)


def receipt(answer: str | BackendError | None) -> Receipt:
    if answer == "":
        answer = BackendError("the backend gave the job an empty id")
    if isinstance(answer, Exception):
        return Receipt(failure=Failure.of(answer))
    if isinstance(answer, Accepted):
        return Receipt(str(answer), warnings=answer.warnings)
    return Receipt(answer)
